"""CUDA C++ sources. Each is compiled behind a prelude of constants, which its first comment lists."""
