"""Executors run a decoder's steps over a KV cache. They differ in who writes that cache: kernels, torch or CANN."""
