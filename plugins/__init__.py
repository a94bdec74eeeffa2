"""CUDA kernels, their launches and weight layouts, and the TensorRT plugins over them."""
