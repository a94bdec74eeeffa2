"""The `onnx` target, and the lowering to standard ONNX ops that `tensorrt` shares."""
