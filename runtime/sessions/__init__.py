"""A session holds one plan on its device, and runs it on named tensors. There is one for each target."""
