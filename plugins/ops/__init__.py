"""For each op: which kernels to build for given shapes, and how to launch them."""
