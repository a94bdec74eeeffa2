"""Digests of what each product of a compile depends on. They decide what is up to date, and name cached artifacts."""

import dataclasses
import functools
import hashlib
import importlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from lmkiln.artifacts.adapters import weight_file
from lmkiln.artifacts.cache import cache_root
from lmkiln.artifacts.hub import find_artifact
from lmkiln.artifacts.plans import PlanKey
from lmkiln.artifacts.reader import Artifact
from lmkiln.compiler.backends.targets import backend_for
from lmkiln.compiler.frontend.checkpoint.files import require_content, weight_files
from lmkiln.compiler.frontend.checkpoint.hub import ModelFolder, find_adapter, find_model
from lmkiln.options import WEIGHT_SETTINGS, CompileOptions
from lmkiln.plugins.cuda.architectures import is_local, local_gpu
from lmkiln.version import __version__

# Two commits can share a version number, so the code counts too: but only the packages that make each product.
_WEIGHT_CODE = ("artifacts", "compiler.ir", "compiler.frontend", "passes.quantise", "calibration_data", "pipeline")
_PLAN_CODE = ("artifacts", "compiler", "passes", "plugins", "pipeline")
_ONLY_IF_GIVEN = [field.name for field in dataclasses.fields(CompileOptions) if not field.repr]


def versions() -> dict[str, str]:
    return {"lmkiln": __version__, **{name: metadata.version(name) for name in ("torch", "onnx-ir")}}


def weights_digest(
    source: ModelFolder, options: CompileOptions, samples: Sequence[Sequence[int]], adapter: ModelFolder | None = None
) -> str:
    """A digest of all that decides the weights. It holds no time or path, so it is the same in every checkout."""
    settings = {name: getattr(options, name) for name in WEIGHT_SETTINGS if name not in _ONLY_IF_GIVEN}
    settings["calib"] = options.calib and options.calib.name
    model, given = (
        _model(source, options, _content),
        _given(dataclasses.replace(options, lora_rank=None), adapter, _content),
    )
    return _digest(_code(_WEIGHT_CODE), versions(), model, settings, samples, *given)


def plan_digest(key: PlanKey, options: CompileOptions) -> str:
    """A digest of the code, tools and settings that decide a plan."""
    tuned_on = local_gpu() if options.tune and key.plugins and is_local(key.arch) else None
    settings = options.dtype, key.act_bits, key.lora_rank
    return _digest(_code(_PLAN_CODE), versions(), settings, tuned_on, backend_for(key).tools(key))


def cache_folder(model: str, options: CompileOptions) -> Path:
    """Where `lmkiln run MODEL` caches its artifact.

    Every run looks it up, so files count by their times, not contents.
    """
    source = find_model(model, options.revision, adapted=options.adapter is not None)
    calibration = options.calib and _stamp(options.calib)
    given = _given(options, find_adapter(options.adapter) if options.adapter else None, _stamp)
    digest = _digest(versions(), _model(source, options, _stamp), calibration, options, local_gpu(), *given)
    return Path(cache_root(), f"{source.name.replace('/', '--')}-{digest[:16]}")


def _given(options: CompileOptions, adapter: ModelFolder | None, identify: Callable[[Path], object]) -> list[object]:
    """Those of the settings that count only if they are given. An adapter and a draft count by their files."""
    settings = {name: getattr(options, name) for name in _ONLY_IF_GIVEN}
    if adapter:
        files = [*adapter.settings_files(), weight_file(adapter.path)]
        settings["adapter"] = adapter.name, adapter.revision or _identify_all(adapter.path, files, identify)
    if options.draft and (artifact := find_artifact(options.draft, None)):
        settings["draft"] = Artifact(artifact).digest
    elif options.draft:
        settings["draft"] = _model(find_model(options.draft, None), options, identify)
    return [setting for setting in settings.items() if setting[1]]


def _model(source: ModelFolder, options: CompileOptions, identify: Callable[[Path], object]) -> object:
    """What identifies a checkpoint: its commit on the hub, or else every file that a compile reads."""
    if source.revision:
        return source.name, source.revision
    files = source.settings_files() + ([] if options.random_weights else weight_files(source.path))
    return source.name, _identify_all(source.path, files, identify)


@functools.cache
def _code(packages: tuple[str, ...]) -> list[object]:
    roots = (Path(str(importlib.import_module(f"lmkiln.{name}").__file__)).parent for name in packages)
    suffixes = (".py", ".cuh", ".jsonl")
    return [
        _identify_all(root, [path for path in root.rglob("*") if path.suffix in suffixes], _content) for root in roots
    ]


def _identify_all(root: Path, files: Iterable[Path], identify: Callable[[Path], object]) -> dict[str, object]:
    paths = sorted(files)
    with ThreadPoolExecutor() as pool:
        return {str(path.relative_to(root)): mark for path, mark in zip(paths, pool.map(identify, paths), strict=True)}


def _content(path: Path) -> str:
    require_content(path)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(path: Path) -> object:
    return (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
