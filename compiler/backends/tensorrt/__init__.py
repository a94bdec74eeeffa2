"""The `tensorrt` target."""
