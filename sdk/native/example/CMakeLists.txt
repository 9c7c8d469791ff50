cmake_minimum_required(VERSION 3.16)
project(caption LANGUAGES CXX)

find_package(lesioncap 1 REQUIRED HINTS "${CMAKE_CURRENT_LIST_DIR}/..")

add_executable(caption caption.cpp)
target_compile_features(caption PRIVATE cxx_std_11)
target_link_libraries(caption PRIVATE lesioncap::lesioncap)
