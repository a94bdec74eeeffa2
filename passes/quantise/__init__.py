"""Quantisation of weights (AWQ, SmoothQuant, GPTQ) and of the KV cache."""
