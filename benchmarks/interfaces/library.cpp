// Drives the C library for library.py. It reads a command a line, and answers each with a number.
//   open | close | caption INDEX | draw INDEX     The number is the call's milliseconds.
#include <lesioncap.h>

#include <chrono>
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>

int main(int, char** argv) {  // MODEL THREADS RAW WIDTH HEIGHT
  std::ifstream file(argv[3], std::ios::binary);
  std::string frames{std::istreambuf_iterator<char>(file), {}};
  const int width = std::stoi(argv[4]), height = std::stoi(argv[5]);
  const size_t bytes = size_t{3} * width * height;
  std::string canvas(bytes, 0);
  lesioncap_model* model = nullptr;
  for (std::string command; std::cin >> command;) {
    size_t index = 0;
    if (command == "caption" || command == "draw") std::cin >> index;
    const auto began = std::chrono::steady_clock::now();
    lesioncap_code code;
    if (command == "open") {
      code = lesioncap_open(argv[1], "cpu", std::stoi(argv[2]), &model);
    } else if (command == "close") {
      code = lesioncap_close(model);
    } else {
      lesioncap_pixels pixels = {sizeof pixels, &frames[index * bytes], bytes, width, height, 0, LESIONCAP_RGB};
      lesioncap_result* result;
      code = lesioncap_caption_pixels(model, &pixels, nullptr, &result);
      pixels.data = &canvas[0];
      if (!code && command == "draw") code = lesioncap_draw_overlay(result, &pixels);
      lesioncap_result_free(result);
    }
    if (code) return std::cerr << lesioncap_last_error() << "\n", 1;
    std::cout << std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - began).count() << std::endl;
  }
}
