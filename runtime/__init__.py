"""Runs an artifact. It knows nothing of the compiler: all that it needs is data in the artifact."""
