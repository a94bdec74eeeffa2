"""TensorRT's side of the kernels."""
