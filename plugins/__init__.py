"""CUDA kernels and their launches, the TensorRT plugins over them, collectives, and CANN's tools."""
