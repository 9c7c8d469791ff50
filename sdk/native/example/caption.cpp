// caption FILE [MODEL]: prints one frame's caption, or why it has none.
#include <lesioncap.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc < 2 || argc > 3) {
    std::cerr << "usage: caption FILE [MODEL]\n";
    return 2;
  }
  lesioncap_model* model = nullptr;
  lesioncap_result* result = nullptr;
  lesioncap_code code = lesioncap_open(argc > 2 ? argv[2] : nullptr, "auto", 0, &model);
  if (code == LESIONCAP_OK) code = lesioncap_caption_file(model, argv[1], nullptr, &result);

  if (code != LESIONCAP_OK) {
    std::cerr << "caption: " << lesioncap_last_error() << "\n";
  } else if (const char* caption = lesioncap_result_caption(result)) {
    std::cout << caption << "\n";
    if (const char* remarks = lesioncap_result_remarks(result)) std::cerr << remarks << "\n";
  } else {
    std::cout << lesioncap_result_status(result) << ": " << lesioncap_result_reason(result) << "\n";
  }
  lesioncap_result_free(result);
  if (model) lesioncap_close(model);
  return code == LESIONCAP_OK ? 0 : 1;
}
