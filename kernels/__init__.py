"""CUDA C++ sources, their compilation and their launch."""
