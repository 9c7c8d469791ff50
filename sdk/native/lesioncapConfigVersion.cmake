# The version is the C API's. A later one serves a program that was written for an earlier one.
file(STRINGS "${CMAKE_CURRENT_LIST_DIR}/../../../include/lesioncap.h" _line REGEX "define LESIONCAP_API_VERSION")
string(REGEX MATCH "[0-9]+" PACKAGE_VERSION "${_line}")
if(PACKAGE_FIND_VERSION VERSION_LESS_EQUAL PACKAGE_VERSION)
  set(PACKAGE_VERSION_COMPATIBLE TRUE)
endif()
if(PACKAGE_FIND_VERSION VERSION_EQUAL PACKAGE_VERSION)
  set(PACKAGE_VERSION_EXACT TRUE)
endif()
