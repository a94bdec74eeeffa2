"""CUDA C++ sources. Each kernel is a class template over a config of constants; `codegen.py` instantiates it."""
