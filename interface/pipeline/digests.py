"""Digests of all that a compile depends on. They hold no time or path, so they are the same in every checkout."""

import functools
import hashlib
import importlib
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from lmkiln import __version__
from lmkiln.artifacts.plans import PlanKey
from lmkiln.compiler.frontend.checkpoint.files import require_content, weight_files
from lmkiln.compiler.frontend.checkpoint.hub import ModelFolder
from lmkiln.options import WEIGHT_SETTINGS, CompileOptions
from lmkiln.plugins.ascend import atc
from lmkiln.plugins.cuda import nvrtc
from lmkiln.plugins.cuda.architectures import is_local, local_gpu
from lmkiln.plugins.tensorrt.library import library_for

_SUBPACKAGES = ("artifacts", "compiler", "passes", "plugins", "runtime")


def versions() -> dict[str, str]:
    return {"lmkiln": __version__, **{name: metadata.version(name) for name in ("torch", "onnx-ir")}}


def weights_digest(source: ModelFolder, options: CompileOptions, samples: Sequence[Sequence[int]]) -> str:
    """Of everything in an artifact but its plans. A folder's files are read whole; on the hub, the commit will do."""
    settings = {name: getattr(options, name) for name in WEIGHT_SETTINGS} | {
        "calib": options.calib and options.calib.name
    }
    files = [] if source.revision else source.settings_files()
    files += [] if source.revision or options.random_weights else weight_files(source.path)
    contents = source.revision or _contents({str(path.relative_to(source.path)): path for path in files})
    return _digest(_own_code(), versions(), source.name, contents, settings, samples)


def plan_digest(key: PlanKey, options: CompileOptions) -> str:
    """Of all that a plan depends on, but for the weights and its key."""
    tools: list[object] = [local_gpu()] if options.tune and key.plugins and is_local(key.arch) else []
    if key.target in ("cuda", "tensorrt") and key.plugins:
        tools.append(nvrtc.version())
    if key.target == "tensorrt":
        tools.append(str(library_for(str(key.arch), key.plugins)))
    if key.target == "ascend":
        tools.append(atc.installed())
    return _digest(_own_code(), versions(), options.dtype, tools)


@functools.cache
def _own_code() -> dict[str, str]:
    """Two commits can share a version number."""
    files: dict[str, Path] = {}
    for package in ("lmkiln", *(f"lmkiln.{name}" for name in _SUBPACKAGES)):
        root = Path(str(importlib.import_module(package).__file__)).parent
        for folder, inner, names in os.walk(root):
            inner[:] = set(inner) - {"__pycache__", *_SUBPACKAGES}
            paths = (Path(folder, name) for name in names if name.endswith((".py", ".cu", ".cuh", ".jsonl")))
            files |= {f"{package}/{path.relative_to(root)}": path for path in paths}
    return _contents(files)


def _contents(files: Mapping[str, Path]) -> dict[str, str]:
    def content(name: str) -> str:
        require_content(files[name])
        with files[name].open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return dict(zip(sorted(files), pool.map(content, sorted(files)), strict=True))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
