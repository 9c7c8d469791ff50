"""Benchmarks of the live page and the C library. Each module is a program that prints JSON."""
