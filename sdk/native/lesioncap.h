/* lesioncap: captions for medical frames. A research demonstration, not a medical device.
 *
 * Any thread may call any function, and threads may share a model. Text is UTF-8.
 * A function that can fail returns a code, and lesioncap_last_error() then gives a sentence.
 */
#ifndef LESIONCAP_H
#define LESIONCAP_H

#include <stddef.h>
#include <stdint.h>

#define LESIONCAP_API __attribute__((visibility("default")))

/* Later versions only add functions, values, and fields at the end of a struct. */
#define LESIONCAP_API_VERSION 1

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t lesioncap_code;
enum {
  LESIONCAP_OK = 0,
  LESIONCAP_INVALID_ARGUMENT = 1, /* a null pointer, or a struct_size that is not the struct's */
  LESIONCAP_INPUT_ERROR = 2,      /* a frame, a size, a stride or an option that cannot be used */
  LESIONCAP_MODEL_ERROR = 3,      /* a bundle that is missing, damaged or giving wrong answers */
  LESIONCAP_DEVICE_ERROR = 4,
  LESIONCAP_CANCELLED = 5,
  LESIONCAP_TIMED_OUT = 6,
  LESIONCAP_CLOSED = 7,            /* the model was closed, before the call or during it */
  LESIONCAP_ENVIRONMENT_ERROR = 8, /* the Python environment is missing or incomplete */
  LESIONCAP_INTERNAL_ERROR = 9
};

/* The library's LESIONCAP_API_VERSION, and its release. */
LESIONCAP_API uint32_t lesioncap_api_version(void);
LESIONCAP_API const char* lesioncap_version(void);

/* Why this thread's last call failed. It is valid until the thread's next call that returns a code. */
LESIONCAP_API const char* lesioncap_last_error(void);

/* ---- Models ---- */

typedef struct lesioncap_model lesioncap_model;

/* `name` is a reference model or a bundle's folder; NULL is lux-mini. `device` is "auto" (or NULL), "cpu" or "cuda".
 * 0 `threads` takes the usable cores. The first call in a process also starts Python. */
LESIONCAP_API lesioncap_code lesioncap_open(const char* name, const char* device, int32_t threads,
                                            lesioncap_model** model);

/* Returns the model's memory. Calls under way, and any later ones, give LESIONCAP_CLOSED. Its results stay valid. */
LESIONCAP_API lesioncap_code lesioncap_close(lesioncap_model* model);

/* ---- Options ---- */

/* A flag that gives up every call whose options name it. Once requested, it stays so. */
typedef struct lesioncap_cancel lesioncap_cancel;
LESIONCAP_API lesioncap_code lesioncap_cancel_create(lesioncap_cancel** cancel);
LESIONCAP_API lesioncap_code lesioncap_cancel_request(lesioncap_cancel* cancel);
LESIONCAP_API lesioncap_code lesioncap_cancel_free(lesioncap_cancel* cancel);

/* Called on the caller's thread with each provisional piece of text. The result's caption and regions are final.
 * Returning other than 0, or throwing, cancels the call. */
typedef int32_t (*lesioncap_token_callback)(const char* text, void* user_data);

/* Zero or NULL leaves a field at its default. Begin with: lesioncap_options options = {sizeof options}; */
typedef struct lesioncap_options {
  size_t struct_size;
  int32_t beams;
  int32_t min_tokens;
  int32_t max_tokens;
  double timeout_s;      /* for the whole call */
  double mm_per_pixel;   /* in place of a file's own scale */
  const char* findings;  /* for a dual-branch model, as "bleeding=yes,mes=2" */
  const char* mask_path; /* for PlaqueCap, in place of the segmenter's */
  lesioncap_cancel* cancel;
  lesioncap_token_callback on_token;
  void* user_data;
} lesioncap_options;

/* ---- Frames ---- */

enum { /* 8 bits a sample, named in the order of their bytes. Alpha is ignored. */
  LESIONCAP_RGB = 1, LESIONCAP_BGR, LESIONCAP_BGRA, LESIONCAP_BGRX, LESIONCAP_GREY,
  LESIONCAP_UYVY, LESIONCAP_YUY2, LESIONCAP_NV12
};
enum { LESIONCAP_BT601 = 1, LESIONCAP_BT709, LESIONCAP_BT2020 };
enum { LESIONCAP_LIMITED_RANGE = 1, LESIONCAP_FULL_RANGE };

/* One frame, top row first. Begin with: lesioncap_pixels pixels = {sizeof pixels}; */
typedef struct lesioncap_pixels {
  size_t struct_size;
  void* data;  /* only lesioncap_draw_overlay writes to it */
  size_t size; /* the bytes at `data`. Nothing past them is touched */
  int32_t width;
  int32_t height;
  int32_t stride; /* bytes from one row to the next; 0 if rows have no padding */
  int32_t format;
  int32_t matrix; /* these two are required for UYVY, YUY2 and NV12 */
  int32_t range;
  void* chroma; /* NV12's second plane; NULL if it follows the first one's last row */
  size_t chroma_size;
  int32_t chroma_stride; /* 0 is the same as `stride` */
} lesioncap_pixels;

typedef struct lesioncap_result lesioncap_result;

/* Each captions one frame: an image, or a DICOM file of one frame. `options` may be NULL.
 * The input is not used after the call returns. On failure `*result` is NULL. An unsuitable frame is no failure. */
LESIONCAP_API lesioncap_code lesioncap_caption_file(lesioncap_model* model, const char* path,
                                                    const lesioncap_options* options, lesioncap_result** result);
LESIONCAP_API lesioncap_code lesioncap_caption_bytes(lesioncap_model* model, const void* data, size_t size,
                                                     const lesioncap_options* options, lesioncap_result** result);
LESIONCAP_API lesioncap_code lesioncap_caption_pixels(lesioncap_model* model, const lesioncap_pixels* pixels,
                                                      const lesioncap_options* options, lesioncap_result** result);

/* ---- Results ---- */

typedef struct lesioncap_region {
  const char* kind;     /* such as "bleeding", "ulceration" or "plaque" */
  const char* position; /* in words */
  int32_t left, top, right, bottom; /* the last two exclusive */
  double weight;
} lesioncap_region;

/* What these return is valid until the result is freed. It is NULL where the result has none, or is itself NULL. */
LESIONCAP_API const char* lesioncap_result_json(const lesioncap_result* result);   /* the whole record */
LESIONCAP_API const char* lesioncap_result_status(const lesioncap_result* result); /* "ok" or "unsuitable" */
LESIONCAP_API const char* lesioncap_result_reason(const lesioncap_result* result); /* why it is unsuitable */
LESIONCAP_API const char* lesioncap_result_caption(const lesioncap_result* result);
LESIONCAP_API const char* lesioncap_result_grade(const lesioncap_result* result); /* such as "0-1" or "2" */
/* What must be shown beside the caption, such as areas, doubt about contours, or findings that conflict. */
LESIONCAP_API const char* lesioncap_result_remarks(const lesioncap_result* result);
LESIONCAP_API size_t lesioncap_result_region_count(const lesioncap_result* result);
LESIONCAP_API const lesioncap_region* lesioncap_result_region(const lesioncap_result* result, size_t index);

/* Draws the result's outlines into a buffer of the frame's size, in any format. No other pixel changes. */
LESIONCAP_API lesioncap_code lesioncap_draw_overlay(const lesioncap_result* result, const lesioncap_pixels* pixels);

/* Free each result once. NULL is allowed. */
LESIONCAP_API void lesioncap_result_free(lesioncap_result* result);

#ifdef __cplusplus
}
#endif

#endif
