// A host program that uses and misuses the C API. host PNG RAW: RAW holds square RGB frames of 256 pixels.
#include <lesioncap.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <clocale>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#define CHECK(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, lesioncap_last_error()), abort()
#define FAILS(code, call) CHECK((call) == (code) && strlen(lesioncap_last_error()) > 5)

const size_t SIDE = 256, BYTES = SIDE * SIDE * 3;

std::string read(const char* path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

lesioncap_pixels frame(std::string& raw, size_t index) {
  return {sizeof(lesioncap_pixels), &raw[index * BYTES], BYTES, SIDE, SIDE, 0, LESIONCAP_RGB};
}

// The record without its source and timings. It frees the result.
std::string record(lesioncap_result* result) {
  std::string json = lesioncap_result_json(result);
  lesioncap_result_free(result);
  const size_t start = json.find("\"frame\"");
  return json.substr(start, json.find("\"timing_ms\"") - start);
}

// What must not change when a frame shares its batch. It frees the result.
std::string answer(lesioncap_result* result) {
  std::string text = std::string(lesioncap_result_grade(result)) + lesioncap_result_caption(result);
  for (size_t at = 0; const lesioncap_region* region = lesioncap_result_region(result, at); ++at) {
    text += region->kind + std::to_string(region->left) + region->position + std::to_string(region->bottom);
  }
  lesioncap_result_free(result);
  return text;
}

std::string process_state() {
  std::string state = std::string(setlocale(LC_ALL, nullptr)) + (getenv("LD_LIBRARY_PATH") ? "set" : "unset");
  for (int number = 1; number < 32; ++number) {
    struct sigaction action {};
    sigaction(number, nullptr, &action);
    state += " " + std::to_string(reinterpret_cast<size_t>(action.sa_handler));
  }
  return state;
}

void inputs_agree(lesioncap_model* model, const char* path, std::string& raw) {
  lesioncap_result* result;
  lesioncap_pixels pixels = frame(raw, 0);
  CHECK(!lesioncap_caption_file(model, path, nullptr, &result));
  puts(lesioncap_result_json(result));
  CHECK(!strcmp(lesioncap_result_status(result), "ok") && !lesioncap_result_reason(result));
  CHECK(lesioncap_result_region_count(result) > 0 && lesioncap_result_region(result, 0)->weight > 0);
  std::string drawn = raw.substr(0, BYTES), file = read(path);
  lesioncap_pixels canvas = frame(drawn, 0);
  CHECK(!lesioncap_draw_overlay(result, &canvas) && drawn != raw.substr(0, BYTES));
  const std::string expected = record(result);
  CHECK(!lesioncap_caption_bytes(model, file.data(), file.size(), nullptr, &result) && record(result) == expected);
  CHECK(!lesioncap_caption_pixels(model, &pixels, nullptr, &result) && record(result) == expected);

  std::string black(SIDE * SIDE * 2, 16);
  pixels = {sizeof pixels, &black[0], black.size(), SIDE, SIDE, 0, LESIONCAP_NV12, LESIONCAP_BT709, LESIONCAP_LIMITED_RANGE};
  CHECK(!lesioncap_caption_pixels(model, &pixels, nullptr, &result) && !lesioncap_result_caption(result));
  CHECK(!strcmp(lesioncap_result_status(result), "unsuitable") && lesioncap_result_reason(result));
  lesioncap_result_free(result);
}

void threads_get_the_serial_results(lesioncap_model* model, std::string& raw) {
  const auto caption = [&](size_t index) {
    lesioncap_result* result;
    const lesioncap_pixels pixels = frame(raw, index);
    CHECK(!lesioncap_caption_pixels(model, &pixels, nullptr, &result));
    return answer(result);
  };
  std::vector<std::string> serial;
  for (size_t index = 0; index < raw.size() / BYTES; ++index) serial.push_back(caption(index));
  std::vector<std::thread> threads;
  for (size_t first = 0; first < 8; ++first) {
    threads.emplace_back([&, first] {
      for (size_t at = first; at < first + 4; ++at) CHECK(caption(at % serial.size()) == serial[at % serial.size()]);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

void misuse_gives_codes(lesioncap_model* model, const char* path, std::string& raw) {
  lesioncap_model* other = model;
  lesioncap_result* result;
  FAILS(LESIONCAP_MODEL_ERROR, lesioncap_open("no/such/bundle\xff", "cpu", 1, &other));
  CHECK(!other);
  CHECK(lesioncap_open(nullptr, "toaster", 1, &other) && lesioncap_open(nullptr, "cpu", -1, &other));
  FAILS(LESIONCAP_INVALID_ARGUMENT, lesioncap_open(nullptr, "cpu", 1, nullptr));
  FAILS(LESIONCAP_INVALID_ARGUMENT, lesioncap_close(nullptr));
  FAILS(LESIONCAP_INVALID_ARGUMENT, lesioncap_caption_file(nullptr, path, nullptr, &result));
  FAILS(LESIONCAP_INVALID_ARGUMENT, lesioncap_caption_file(model, nullptr, nullptr, &result));
  FAILS(LESIONCAP_INVALID_ARGUMENT, lesioncap_caption_file(model, path, nullptr, nullptr));
  FAILS(LESIONCAP_INVALID_ARGUMENT, lesioncap_caption_bytes(model, nullptr, 9, nullptr, &result));
  FAILS(LESIONCAP_INVALID_ARGUMENT, lesioncap_caption_pixels(model, nullptr, nullptr, &result));
  FAILS(LESIONCAP_INVALID_ARGUMENT, lesioncap_draw_overlay(nullptr, nullptr));
  FAILS(LESIONCAP_INPUT_ERROR, lesioncap_caption_file(model, "missing\xff.png", nullptr, &result));
  for (size_t size : {size_t{0}, size_t{9}, size_t{1} << 40, SIZE_MAX}) {
    FAILS(LESIONCAP_INPUT_ERROR, lesioncap_caption_bytes(model, raw.data(), size, nullptr, &result));
  }
  CHECK(!result && !lesioncap_result_json(nullptr) && !lesioncap_result_region(nullptr, 0));
  lesioncap_result_free(nullptr);

  using P = lesioncap_pixels;
  for (int32_t P::*field : {&P::width, &P::height, &P::stride, &P::format}) {
    for (int32_t value : {INT32_MIN, -1, 257, 1 << 20, INT32_MAX}) {
      P pixels = frame(raw, 0);
      pixels.*field = value;
      FAILS(LESIONCAP_INPUT_ERROR, lesioncap_caption_pixels(model, &pixels, nullptr, &result));
    }
  }
  P pixels = frame(raw, 0);
  pixels.format = LESIONCAP_UYVY;  // with no matrix
  FAILS(LESIONCAP_INPUT_ERROR, lesioncap_caption_pixels(model, &pixels, nullptr, &result));
  pixels.data = nullptr;
  FAILS(LESIONCAP_INVALID_ARGUMENT, lesioncap_caption_pixels(model, &pixels, nullptr, &result));
  lesioncap_options options = {};
  FAILS(LESIONCAP_INVALID_ARGUMENT, lesioncap_caption_file(model, path, &options, &result));
  options = {sizeof options, -3};
  FAILS(LESIONCAP_INPUT_ERROR, lesioncap_caption_file(model, path, &options, &result));
  options = {sizeof options};
  options.findings = "bleeding=yes";
  FAILS(LESIONCAP_INPUT_ERROR, lesioncap_caption_file(model, path, &options, &result));
}

void tokens_deadlines_and_cancelling(lesioncap_model* model, const char* path) {
  lesioncap_result* result;
  std::string text;
  lesioncap_options options = {sizeof options};
  options.user_data = &text;
  options.on_token = [](const char* piece, void* text) { return *static_cast<std::string*>(text) += piece, 0; };
  CHECK(!lesioncap_caption_file(model, path, &options, &result) && text == lesioncap_result_caption(result));
  lesioncap_result_free(result);
  options.on_token = [](const char*, void*) { return 1; };
  FAILS(LESIONCAP_CANCELLED, lesioncap_caption_file(model, path, &options, &result));
  options.on_token = [](const char*, void*) -> int32_t { throw std::runtime_error("the host's own"); };
  FAILS(LESIONCAP_CANCELLED, lesioncap_caption_file(model, path, &options, &result));

  options = {sizeof options};
  options.timeout_s = 1e-5;
  FAILS(LESIONCAP_TIMED_OUT, lesioncap_caption_file(model, path, &options, &result));
  options.timeout_s = 0;
  CHECK(!lesioncap_cancel_create(&options.cancel) && !lesioncap_cancel_request(options.cancel));
  FAILS(LESIONCAP_CANCELLED, lesioncap_caption_file(model, path, &options, &result));
  CHECK(!lesioncap_cancel_free(options.cancel));
  FAILS(LESIONCAP_INVALID_ARGUMENT, lesioncap_caption_file(model, path, &options, &result));
}

void closing_during_calls(lesioncap_model* model, const char* path, std::string& raw) {
  lesioncap_result* kept;
  CHECK(!lesioncap_caption_file(model, path, nullptr, &kept));
  std::atomic<int> done{0};
  std::vector<std::thread> threads;
  for (int count = 0; count < 8; ++count) {
    threads.emplace_back([&] {
      lesioncap_result* result;
      lesioncap_code code;
      for (; !(code = lesioncap_caption_file(model, path, nullptr, &result)); ++done) lesioncap_result_free(result);
      FAILS(LESIONCAP_CLOSED, code);
    });
  }
  while (done < 3) usleep(1000);
  CHECK(!lesioncap_close(model));
  for (std::thread& thread : threads) thread.join();
  FAILS(LESIONCAP_CLOSED, lesioncap_close(model));
  const lesioncap_pixels pixels = frame(raw, 0);
  CHECK(!lesioncap_draw_overlay(kept, &pixels) && !answer(kept).empty());

  lesioncap_options options = {sizeof options};  // and from within a call
  CHECK(!lesioncap_open(nullptr, "cpu", 1, &model));
  options.user_data = model;
  options.on_token = [](const char*, void* model) { return lesioncap_close(static_cast<lesioncap_model*>(model)), 0; };
  FAILS(LESIONCAP_CLOSED, lesioncap_caption_file(model, path, &options, &kept));
}

int main(int, char** argv) {
  const std::string before = process_state();
  std::string raw = read(argv[2]);
  lesioncap_model* model;
  CHECK(lesioncap_api_version() == LESIONCAP_API_VERSION);
  std::thread([&] { CHECK(!lesioncap_open(nullptr, "cpu", 1, &model)); }).join();  // Python outlives its first thread
  inputs_agree(model, argv[1], raw);
  threads_get_the_serial_results(model, raw);
  misuse_gives_codes(model, argv[1], raw);
  tokens_deadlines_and_cancelling(model, argv[1]);
  closing_during_calls(model, argv[1], raw);
  CHECK(process_state() == before);
}
