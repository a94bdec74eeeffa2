"""The user's cache folder. Everything in it can be made again."""

import contextlib
import os
from pathlib import Path


def cache_root() -> Path:
    if folder := os.environ.get("LMKILN_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lmkiln")


def read_cached(name: str) -> bytes:
    """A cached file's content, or no bytes if it is absent."""
    with contextlib.suppress(OSError):
        return (cache_root() / name).read_bytes()
    return b""


def write_cached(name: str, content: bytes) -> None:
    """Caches a file if it can. A read-only home costs only time, so it is no error."""
    path = cache_root() / name
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
