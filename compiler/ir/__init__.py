"""The IR: an `onnx_ir` graph of lmkiln's ops over packed tokens, and the evaluator that runs their references."""
