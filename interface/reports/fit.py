"""Whether a model would fit a device, told from its config alone."""

import contextlib
import dataclasses
import logging
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from lmkiln.artifacts.manifest import Dimensions, Source
from lmkiln.artifacts.plans import PlanKey
from lmkiln.compiler.backends.targets import check_features, plan_keys
from lmkiln.errors import MissingExtraError, UsageError
from lmkiln.options import QUANTISATIONS, CompileOptions
from lmkiln.passes.quantise.distributed import CalibrationGroup
from lmkiln.pipeline.quantise import Quantisation, count_parameters
from lmkiln.pipeline.weights import WeightSpec
from lmkiln.plugins.cuda import nvrtc
from lmkiln.reports.dry_load import EXECUTORS, ArtifactOutline, dry_load
from lmkiln.runtime.limits import Limits

log = logging.getLogger(__name__)

_CUDA_CONTEXT_BYTES = 1 << 30  # the context, cuBLAS and torch's kernels: what loads on an H200 took beside tensors
_DEGREES = (1, 2, 4, 8)
_ARCHITECTURE = "sm_90"  # a weight has one layout on every card
_UNITS = {"m": 20, "g": 30, "t": 40}


@dataclass(frozen=True)
class Fit:
    """One quantisation at one TP degree. Sizes are those of the rank that has the least room."""

    quant: str
    tp: int
    weight_bytes: int = 0
    kv_bytes_per_token: int = 0
    cache_tokens: int = 0  # 0: it would not load
    context: int = 0  # the longest sequence that it could hold
    sequences: int = 0  # in one step
    used_bytes: int = 0  # of the device, by all of a load
    refusal: str | None = None  # why such a plan cannot be compiled


@dataclass(frozen=True)
class Estimate:
    source: Source
    dimensions: Dimensions
    imported: str | None  # how the checkpoint is quantised, if it is
    target: str
    kv_bits: int
    memory_bytes: int
    fits: list[Fit]


def parse_memory(given: str) -> int:
    """Memory is sold in powers of two, so GB means GiB here."""
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*([mgt])(?:i?b)?", given.strip().lower())
    if not found or not float(found[1]):
        raise UsageError(f"--memory takes a size with its unit, such as 24GB or 23028MiB, not {given!r:.60}.")
    return int(float(found[1]) * 2 ** _UNITS[found[2]])


def estimate(model: str, memory: int, options: CompileOptions, quants: tuple[str, ...], limits: Limits) -> Estimate:
    """For each of `quants` and `options.tp`; by default, all that the model takes. It raises for one not supported."""
    [target], cpu = options.target, torch.device("cpu")
    if target not in EXECUTORS:
        raise UsageError(f"There is an estimate for --target {' and '.join(EXECUTORS)}, and not for {target!r:.60}.")
    with _as_folder(model) as folder:
        spec = WeightSpec(folder, dataclasses.replace(options, random_weights=True), CalibrationGroup(cpu))
    source, config = spec.source, spec.source.config
    architectures = [_ARCHITECTURE] * (target == "cuda")
    degrees, bits = options.tp or _DEGREES, options.kv_bits or (16,)
    keys = plan_keys([target], architectures, degrees, bits, options.dtype, config.dtype, no_plugins=False)
    check_features(keys, [layer.attention for layer in source.decoder.layers], source.decoder.has_experts)
    if target == "cuda":
        _warn_without_nvrtc()
    if config.quantisation and set(quants) - {"none"}:
        raise UsageError(f"{model} is already quantised, with {config.quantisation}. Leave out --quant.")

    graph, tower = source.graph(True, cpu), source.tower(True, cpu) if source.vision else None
    parameters = sum(count_parameters(each) for each in (graph, tower) if each is not None)
    origin = Source(model, source.folder.revision, config.family, random_weights=True, dtype=config.dtype)
    dimensions = Dimensions(parameters, len(source.decoder.layers), source.decoder.vocabulary, spec.context)
    fits = []
    for quant in ("none",) if config.quantisation else dict.fromkeys(quants or QUANTISATIONS):
        try:
            quantised = Quantisation(source, graph, dataclasses.replace(spec.options, quant=quant), spec.ranks, [])
        except UsageError as refusal:
            fits += [Fit(quant, key.tp, refusal=str(refusal)) for key in keys]
        else:
            outline = ArtifactOutline(quantised.outline(), tower, origin, dimensions)
            fits += [_fit(outline, quant, key, memory, limits) for key in keys]
    if all(fit.refusal for fit in fits):
        raise UsageError(fits[0].refusal)
    imported = str(config.quantisation) if config.quantisation else None
    return Estimate(origin, dimensions, imported, target, bits[0], memory, fits)


def as_text(found: Estimate) -> str:
    model, context = found.dimensions, found.dimensions.context
    lines = [
        f"Model    {found.source.name}",
        f"Shape    {found.source.family}, {model.parameters / 1e6:,.1f}M parameters, context {context}",
        *([f"Weights  as in the checkpoint, {found.imported}"] if found.imported else []),
        f"Fit      supported on {found.target}; {_gibibytes(found.memory_bytes)} a rank, {found.kv_bits}-bit KV cache",
        "",
        f"{'quant':<12}{'tp':>3}{'weights a rank':>17}{'cache tokens':>15}{'context':>10}{'sequences':>11}",
    ]
    for fit in found.fits:
        room = (
            f"{fit.cache_tokens:>15,}{fit.context:>10,}{fit.sequences:>11}" if fit.cache_tokens else "   does not fit"
        )
        figures = f"   {fit.refusal}" if fit.refusal else f"{_gibibytes(fit.weight_bytes):>17}{room}"
        lines.append(f"{'as stored' if found.imported else fit.quant:<12}{fit.tp:>3}{figures}")
    return "\n".join(lines)


def _fit(artifact: ArtifactOutline, quant: str, key: PlanKey, memory: int, limits: Limits) -> Fit:
    try:
        ranks = artifact.ranks(key)
    except UsageError as refusal:
        return Fit(quant, key.tp, refusal=str(refusal))
    overhead = _CUDA_CONTEXT_BYTES if key.target == "cuda" else 0
    weights, page_size = max(rank.weight_bytes for rank in ranks), ranks[0].plan.page_size
    fit = Fit(quant, key.tp, weights, max(rank.plan.page_bytes(key) for rank in ranks) // page_size)
    distinct = {id(rank): rank for rank in ranks}.values()
    rooms = [room for rank in distinct if (room := dry_load(artifact, key, rank, limits, memory, memory - overhead))]
    # The ranks agree on the smallest cache.
    return dataclasses.replace(fit, **min(rooms)._asdict()) if len(rooms) == len(distinct) else fit


def _warn_without_nvrtc() -> None:
    try:
        nvrtc.version()
    except MissingExtraError:
        log.warning(
            "Without lmkiln's `cuda` extra, the model's head size and widths are not held to the kernels' limits."
        )


@contextlib.contextmanager
def _as_folder(model: str) -> Iterator[str]:
    """A model's name or folder as it is. A lone config, under whatever name, gets a folder to itself."""
    path = Path(model).expanduser()
    if path.suffix == ".json" and not path.exists():
        raise UsageError(f"{model} does not exist.")
    if not path.is_file():
        yield model
    elif path.name == "config.json":  # some quantisers keep their settings beside it
        yield str(path.parent)
    else:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").symlink_to(path.resolve())
            try:
                yield folder
            except UsageError as error:
                raise UsageError(str(error).replace(f"{folder}/config.json", model)) from error


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
