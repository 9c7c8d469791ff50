// The functions of lesioncap.h. They check pointers and convert values; all else is in bridge.py.
#include "interpreter.h"

#include <vector>

#include "build_config.h"

using lesioncap::call;
using lesioncap::checked;
using lesioncap::Failure;
using lesioncap::Object;
using lesioncap::Python;

// Its strings lie within `held`, a tuple that never changes, so reading them needs no GIL.
struct lesioncap_result {
  Object held;
  PyObject* drawable;
  const char *json, *status, *reason, *caption, *grade, *remarks;
  std::vector<lesioncap_region> regions;
};

namespace {

thread_local std::string last_error;

// Runs a function's body, and turns whatever it throws into a code.
template <typename Body>
lesioncap_code guarded(Body body) noexcept {
  try {
    body();
    last_error.clear();
    return LESIONCAP_OK;
  } catch (Failure& failure) {
    last_error = std::move(failure.sentence);
    return failure.code;
  } catch (const std::exception&) {
    last_error = "Out of memory.";
    return LESIONCAP_INTERNAL_ERROR;
  }
}

void require(const void* pointer, const char* name) {
  if (!pointer) throw Failure{LESIONCAP_INVALID_ARGUMENT, std::string("`") + name + "` is null."};
}

// Requires somewhere to put an answer, and clears it.
template <typename T>
void require_output(T** output, const char* name) {
  require(output, name);
  *output = nullptr;
}

template <typename Struct>
void require_struct(const Struct* given, const char* name) {
  require(given, name);
  if (given->struct_size != sizeof(Struct)) {
    throw Failure{LESIONCAP_INVALID_ARGUMENT, std::string("The struct_size of `") + name + "` is not this library's."};
  }
}

// A model or a cancel flag is a number that bridge.py never gives out again, so a stale one is only an error.
unsigned long long number_of(const void* handle) { return reinterpret_cast<uintptr_t>(handle); }

template <typename T>
T* handle_of(const Object& number) {
  return static_cast<T*>(PyLong_AsVoidPtr(number.get()));
}

Object memory(const void* data, size_t size, int access) {
  if (size > PY_SSIZE_T_MAX) throw Failure{LESIONCAP_INPUT_ERROR, "No buffer is that large."};
  if (!data) return Object(Py_NewRef(Py_None));
  return checked(PyMemoryView_FromMemory(static_cast<char*>(const_cast<void*>(data)), size, access));
}

Object pixel_buffer(const lesioncap_pixels* pixels, int access) {
  require_struct(pixels, "pixels");
  require(pixels->data, "pixels->data");
  const Object data = memory(pixels->data, pixels->size, access);
  const Object chroma = memory(pixels->chroma, pixels->chroma_size, access);
  return call("pixel_buffer", "OiiiiiiOi", data.get(), pixels->width, pixels->height, pixels->stride, pixels->format,
              pixels->matrix, pixels->range, chroma.get(), pixels->chroma_stride);
}

// Gives a piece of text to the caller's function, without the GIL. Returns whether to stop.
PyObject* pass_token(PyObject* capsule, PyObject* text) {
  const auto* options = static_cast<const lesioncap_options*>(PyCapsule_GetPointer(capsule, nullptr));
  const char* piece = PyBytes_AsString(text);
  if (!options || !piece) return nullptr;
  bool stop = true;
  PyThreadState* state = PyEval_SaveThread();
  try {
    stop = options->on_token(piece, options->user_data) != 0;
  } catch (...) {  // it may not unwind through Python
  }
  PyEval_RestoreThread(state);
  return PyBool_FromLong(stop);
}

Object token_callback(const lesioncap_options& options) {
  static PyMethodDef definition = {"on_token", pass_token, METH_O, nullptr};
  if (!options.on_token) return Object(Py_NewRef(Py_None));
  const Object capsule = checked(PyCapsule_New(const_cast<lesioncap_options*>(&options), nullptr, nullptr));
  return checked(PyCFunction_New(&definition, capsule.get()));
}

std::unique_ptr<lesioncap_result> unpack(Object held) {
  auto result = std::make_unique<lesioncap_result>();
  PyObject* regions;
  if (!PyArg_ParseTuple(held.get(), "OyzzzzzO!", &result->drawable, &result->json, &result->status, &result->reason,
                        &result->caption, &result->grade, &result->remarks, &PyTuple_Type, &regions)) {
    checked(nullptr);
  }
  result->regions.resize(PyTuple_Size(regions));
  Py_ssize_t index = 0;
  for (lesioncap_region& r : result->regions) {
    PyObject* fields = PyTuple_GetItem(regions, index++);
    if (!PyArg_ParseTuple(fields, "ssiiiid", &r.kind, &r.position, &r.left, &r.top, &r.right, &r.bottom, &r.weight)) {
      checked(nullptr);
    }
  }
  result->held = std::move(held);
  return result;
}

// `frame` makes the Python object to caption, once the GIL is held.
template <typename Frame>
lesioncap_code caption(lesioncap_model* model, const lesioncap_options* given, lesioncap_result** result, Frame frame) {
  return guarded([&] {
    require_output(result, "result");
    require(model, "model");
    if (given) require_struct(given, "options");
    const lesioncap_options options = given ? *given : lesioncap_options{};
    const Python python;
    const Object source = frame(), on_token = token_callback(options);
    const Object keywords = call("keywords", "iiiddyyK", options.beams, options.min_tokens, options.max_tokens,
                                 options.timeout_s, options.mm_per_pixel, options.findings, options.mask_path,
                                 number_of(options.cancel));
    *result = unpack(call("caption", "KOOO", number_of(model), source.get(), keywords.get(), on_token.get())).release();
  });
}

lesioncap_code call_on(const char* function, const void* handle, const char* name) {
  return guarded([&] {
    require(handle, name);
    const Python python;
    call(function, "(K)", number_of(handle));
  });
}

}  // namespace

uint32_t lesioncap_api_version(void) { return LESIONCAP_API_VERSION; }
const char* lesioncap_version(void) { return LESIONCAP_RELEASE; }
const char* lesioncap_last_error(void) { return last_error.c_str(); }

lesioncap_code lesioncap_open(const char* name, const char* device, int32_t threads, lesioncap_model** model) {
  return guarded([&] {
    require_output(model, "model");
    const Python python;
    *model = handle_of<lesioncap_model>(call("open_model", "yyis", name, device, threads, LESIONCAP_RELEASE));
  });
}

lesioncap_code lesioncap_close(lesioncap_model* model) { return call_on("close_model", model, "model"); }

lesioncap_code lesioncap_cancel_create(lesioncap_cancel** cancel) {
  return guarded([&] {
    require_output(cancel, "cancel");
    const Python python;
    *cancel = handle_of<lesioncap_cancel>(call("create_cancel", "()"));
  });
}

lesioncap_code lesioncap_cancel_request(lesioncap_cancel* cancel) { return call_on("request_cancel", cancel, "cancel"); }
lesioncap_code lesioncap_cancel_free(lesioncap_cancel* cancel) { return call_on("free_cancel", cancel, "cancel"); }

lesioncap_code lesioncap_caption_file(lesioncap_model* model, const char* path, const lesioncap_options* options,
                                      lesioncap_result** result) {
  return caption(model, options, result, [&] {
    require(path, "path");
    return checked(PyUnicode_DecodeFSDefault(path));
  });
}

lesioncap_code lesioncap_caption_bytes(lesioncap_model* model, const void* data, size_t size,
                                       const lesioncap_options* options, lesioncap_result** result) {
  return caption(model, options, result, [&] {
    require(data, "data");
    return call("file_bytes", "(O)", memory(data, size, PyBUF_READ).get());
  });
}

lesioncap_code lesioncap_caption_pixels(lesioncap_model* model, const lesioncap_pixels* pixels,
                                        const lesioncap_options* options, lesioncap_result** result) {
  return caption(model, options, result, [&] { return pixel_buffer(pixels, PyBUF_READ); });
}

const char* lesioncap_result_json(const lesioncap_result* result) { return result ? result->json : nullptr; }
const char* lesioncap_result_status(const lesioncap_result* result) { return result ? result->status : nullptr; }
const char* lesioncap_result_reason(const lesioncap_result* result) { return result ? result->reason : nullptr; }
const char* lesioncap_result_caption(const lesioncap_result* result) { return result ? result->caption : nullptr; }
const char* lesioncap_result_grade(const lesioncap_result* result) { return result ? result->grade : nullptr; }
const char* lesioncap_result_remarks(const lesioncap_result* result) { return result ? result->remarks : nullptr; }
size_t lesioncap_result_region_count(const lesioncap_result* result) { return result ? result->regions.size() : 0; }

const lesioncap_region* lesioncap_result_region(const lesioncap_result* result, size_t index) {
  return index < lesioncap_result_region_count(result) ? &result->regions[index] : nullptr;
}

lesioncap_code lesioncap_draw_overlay(const lesioncap_result* result, const lesioncap_pixels* pixels) {
  return guarded([&] {
    require(result, "result");
    const Python python;
    call("draw_overlay", "OO", result->drawable, pixel_buffer(pixels, PyBUF_WRITE).get());
  });
}

void lesioncap_result_free(lesioncap_result* result) {
  if (!result) return;
  const Python python;  // it has started, since there is a result
  delete result;
}
