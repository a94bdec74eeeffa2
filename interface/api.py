"""The entry points of the Python API: `compile`, `export` and `load`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lmkiln.adapters import adapter_folders
from lmkiln.artifacts.hub import locate_artifact
from lmkiln.artifacts.reader import Artifact
from lmkiln.runtime.engine import Engine
from lmkiln.runtime.limits import checked_limits, checked_speculation
from lmkiln.runtime.loader import load_model
from lmkiln.settings_file import CompileRequest

PathLike = str | os.PathLike[str]


def compile(
    model: PathLike | None = None,
    output: PathLike | None = None,
    *,
    config: PathLike | None = None,
    force: bool | None = None,
    revision: str | None = None,
    adapter: PathLike | None = None,
    lora_rank: int | None = None,
    draft: PathLike | None = None,
    quant: str | None = None,
    group_size: int | None = None,
    no_compensation: bool | None = None,
    quant_head: bool | None = None,
    refine: bool | None = None,
    keep_float: str | Sequence[str] | None = None,
    dtype: str | None = None,
    target: str | Sequence[str] | None = None,
    arch: str | Sequence[str] | None = None,
    tp: int | Sequence[int] | None = None,
    kv_bits: int | Sequence[int] | None = None,
    act_bits: int | None = None,
    no_plugins: bool | None = None,
    tune: bool | None = None,
    session_len: int | None = None,
    calib: PathLike | None = None,
    calib_samples: int | None = None,
    calib_seqlen: int | None = None,
    random_weights: bool | None = None,
    text_only: bool | None = None,
    hf_overrides: Mapping[str, Any] | str | None = None,
) -> Path:
    """Compiles a hub name or a folder into the artifact `output`, or adds plans to an artifact.

    The keywords are `lmkiln compile`'s flags. None leaves one to the TOML file `config`, or at its default.
    """
    request = CompileRequest.of(**locals())

    from lmkiln.pipeline.stages import compile_model  # a program that only runs artifacts never loads the compiler

    compile_model(request.model, request.output, request.options)
    return request.output


def export(
    artifact: PathLike, output: PathLike, *, format: str = "compressed-tensors", config_from: PathLike | None = None
) -> Path:
    """Writes an artifact into a new folder as a Hugging Face checkpoint, in compressed-tensors' or AutoAWQ's layout."""
    from lmkiln.exporting.checkpoint import export_artifact

    folder, model = Path(output).expanduser(), None if config_from is None else os.fspath(config_from)
    export_artifact(Artifact(locate_artifact(os.fspath(artifact))), folder, format, model)
    return folder


def load(
    artifact: PathLike,
    *,
    target: str = "auto",
    tp: int | None = None,
    kv_bits: int | None = None,
    enable_prefix_caching: bool = True,
    image_hosts: str | Sequence[str] = (),
    max_tiles: int | None = None,
    max_pixels: int | None = None,
    session_len: int | None = None,
    max_batch_size: int | None = None,
    max_prefill_token_num: int | None = None,
    cache_max_entry_count: float | None = None,
    gpu_memory_utilization: float | None = None,
    adapters: Mapping[str, PathLike] | None = None,
    speculate: str = "auto",
) -> Engine:
    """Loads the plan that fits this machine and replays its probes. It answers correctly, or raises."""
    hosts = [image_hosts] if isinstance(image_hosts, str) else image_hosts
    limits = checked_limits(
        session_len,
        max_batch_size,
        max_prefill_token_num,
        cache_max_entry_count,
        gpu_memory_utilization,
        max_tiles,
        max_pixels,
    )
    folder, extras = locate_artifact(os.fspath(artifact)), (adapter_folders(adapters), checked_speculation(speculate))
    model = load_model(folder, target, tp, kv_bits, limits, hosts, *extras)
    return Engine(model, enable_prefix_caching)
