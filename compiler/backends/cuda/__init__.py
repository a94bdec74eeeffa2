"""The `cuda` target, and the lowering to our kernels that `tensorrt` shares."""
