# find_package(lesioncap) gives the target lesioncap::lesioncap.
get_filename_component(_lesioncap_root "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
if(NOT TARGET lesioncap::lesioncap)
  add_library(lesioncap::lesioncap SHARED IMPORTED)
  set_target_properties(lesioncap::lesioncap PROPERTIES
    IMPORTED_LOCATION "${_lesioncap_root}/lib/liblesioncap.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_lesioncap_root}/include")
endif()
unset(_lesioncap_root)
