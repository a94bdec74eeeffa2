"""The on-disk format, and the contracts that the compiler and the runtime share through it."""
