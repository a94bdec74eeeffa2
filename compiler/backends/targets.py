"""What each target can do. Compile refuses from this table, and the tests and the docs are held to it."""

import importlib
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from lmkiln.artifacts.adapter_slots import MAX_RANK, RANK_STEP
from lmkiln.artifacts.attention import KV_BITS, AttentionSpec
from lmkiln.artifacts.formats.fp4 import Fp4
from lmkiln.artifacts.formats.grouped import GroupedIntegers
from lmkiln.artifacts.plans import PlanKey
from lmkiln.artifacts.recurrent import DeltaNetSpec
from lmkiln.compiler.backends.base import Backend
from lmkiln.compiler.ir.graph import DRAFT_GRAPH, caches_of
from lmkiln.compiler.ir.linears import linears_of
from lmkiln.errors import UsageError
from lmkiln.plugins.ascend import chips
from lmkiln.plugins.cuda.architectures import (
    ARCHITECTURES,
    is_local,
    local_architecture,
    local_gpu,
    torch_unsupported_reason,
)
from lmkiln.plugins.tensorrt.library import library_for

log = logging.getLogger(__name__)

# What only some models need, and only some targets have.
EXPERTS = "mixtures of experts"
RECURRENCE = "Gated DeltaNet layers"
GATED_ATTENTION = "gated attention"
VALUE_NORMS = "attention with normalised values"  # with the rest of Gemma 4: heads of 512, shared KV, capped logits
ADAPTERS = "adapters that are named at load"
DRAFTS = "drafts for speculation"
_EVERY_FEATURE = frozenset({EXPERTS, RECURRENCE, GATED_ATTENTION, VALUE_NORMS, ADAPTERS, DRAFTS})


@dataclass(frozen=True)
class Capabilities:
    dtypes: tuple[str, ...]  # `auto` takes the first, unless the checkpoint and the card both have bfloat16
    architectures: tuple[str, ...] = ()
    default_architectures: tuple[str, ...] = ()  # where there is no card to ask
    kv_bits: tuple[int, ...] = KV_BITS
    why_no_other_kv_bits: str = ""
    act_bits: tuple[int, ...] = (16,)  # beside 4-bit weights
    int8_products: bool = False
    windowed_pools: bool = False  # whether a windowed layer gives back the pages that leave its window
    features: frozenset[str] = frozenset()


_HALVES = ("float16", "bfloat16")
TARGETS = {
    "cuda": Capabilities(
        _HALVES,
        tuple(ARCHITECTURES),
        ("sm_80", "sm_86", "sm_90"),
        act_bits=(16, 8),
        windowed_pools=True,
        features=_EVERY_FEATURE,
    ),
    "tensorrt": Capabilities(
        _HALVES,
        tuple(arch for arch in ARCHITECTURES if arch != "sm_70"),
        ("sm_86",),
        act_bits=(16, 8),
        windowed_pools=True,
        features=_EVERY_FEATURE,
    ),
    "ascend": Capabilities(
        _HALVES,
        chips.CHIPS,
        (chips.DEFAULT_CHIP,),
        kv_bits=(16,),
        why_no_other_kv_bits="CANN's paged attention cannot prefill from a cache with a scale for each token.",
        features=frozenset({EXPERTS}),
    ),
    "onnx": Capabilities(
        ("float32", "float16"),
        int8_products=True,
        windowed_pools=True,
        features=_EVERY_FEATURE,
    ),
}


def window_of(graph: ir.Graph, key: PlanKey) -> int:
    """The `window` of its plan. An engine without plugins keeps every page, so that its profiles bound one table.

    So does a draft, which has the decoder's page numbers.
    """
    gives_back = TARGETS[key.target].windowed_pools and key.plugins and graph.name != DRAFT_GRAPH
    return max((cache.window for cache in caches_of(graph).values() if gives_back), default=0)


def backend_for(key: PlanKey) -> Backend:
    module = importlib.import_module(f"lmkiln.compiler.backends.{key.target}.backend")
    backend: Backend = module.BACKEND if key.plugins else module.PLUGIN_FREE_BACKEND
    return backend


def plan_keys(
    targets: Sequence[str],
    architectures: Sequence[str],
    degrees: Sequence[int],
    kv_bits: Sequence[int],
    dtype: str,
    checkpoint_dtype: str,
    no_plugins: bool,
    act_bits: int = 16,
    lora_rank: int = 0,
) -> list[PlanKey]:
    """The key of every plan that was asked for, with each `auto` resolved."""
    if local_gpu() and (reason := torch_unsupported_reason()):  # calibration and the probes would run on it
        raise UsageError(f"{reason}, or hide the card with CUDA_VISIBLE_DEVICES= to compile on the CPU.")
    for target in targets:
        if target not in ("auto", *TARGETS):
            raise UsageError(f"There is no target {target!r}. Choose from: auto, {', '.join(TARGETS)}.")
    targets = [each for target in targets for each in (_automatic(architectures) if target == "auto" else [target])]
    for given in architectures:
        if not any(_is_for(target, given) for target in targets):
            raise UsageError(f"--arch {given} names an architecture that the {targets[0]} target does not take.")
    if no_plugins and "tensorrt" not in targets:
        raise UsageError("--no-plugins has no effect without --target tensorrt.")
    if lora_rank > MAX_RANK:
        raise UsageError(f"--lora-rank may be {MAX_RANK} at most. Merge a larger adapter with --adapter.")
    for tp in degrees:
        if type(tp) is not int or tp < 1:
            raise UsageError(f"--tp must be a positive integer, not {tp!r}.")
        if no_plugins and tp > 1:
            raise UsageError("An engine without plugins has no collectives, so --no-plugins takes only --tp 1.")

    keys, rank = [], lora_rank + -lora_rank % RANK_STEP
    for target in dict.fromkeys(targets):
        can, plugins = TARGETS[target], not (no_plugins and target == "tensorrt")
        # Each engine without plugins holds the weights, so there a precision is planned only when it is asked for.
        precisions = kv_bits or (can.kv_bits if plugins else [16])
        shares = target == "tensorrt" and "cuda" in targets
        wanted = _architectures(target, _with_engines(architectures, plugins) if shares else architectures)
        for arch, tp, bits in itertools.product(wanted, degrees, precisions):
            _require(target, "--kv-bits", bits, can.kv_bits, can.why_no_other_kv_bits)
            settled = _settle_dtype(target, arch, dtype, checkpoint_dtype)
            keys.append(PlanKey(target, arch, tp, settled, bits, plugins, act_bits=act_bits, lora_rank=rank))
    for key in keys:
        _check_act_bits(key)
        require_features([key], [ADAPTERS] * bool(lora_rank))
    return list(dict.fromkeys(keys))


def _check_act_bits(key: PlanKey) -> None:
    can = TARGETS[key.target]
    _require(key.target, "--act-bits", key.act_bits, can.act_bits, "8 takes lmkiln's kernels, on cuda or tensorrt.")
    if key.act_bits == 16:
        return
    if not key.plugins:
        raise UsageError("--act-bits 8 takes lmkiln's kernels, which --no-plugins leaves out.")
    if ARCHITECTURES[str(key.arch)].is_volta:
        raise UsageError("--act-bits 8 needs int8 tensor cores, which begin with sm_75. V100 (sm_70) has none.")


def check_features(keys: Sequence[PlanKey], layers: Sequence[AttentionSpec | DeltaNetSpec], experts: bool) -> None:
    """Refuses a model that has something that a plan's target lacks."""
    attention = [spec for spec in layers if isinstance(spec, AttentionSpec)]
    needs = {
        EXPERTS: experts,
        RECURRENCE: len(attention) < len(layers),
        GATED_ATTENTION: any(spec.gated for spec in attention),
        VALUE_NORMS: any(spec.value_norm for spec in attention),
    }
    require_features(keys, [feature for feature in needs if needs[feature]])


def has_feature(key: PlanKey, feature: str) -> bool:
    return feature in TARGETS[key.target].features and key.plugins


def require_features(keys: Sequence[PlanKey], needed: Sequence[str]) -> None:
    for key, feature in itertools.product(keys, sorted(needed)):
        if feature not in TARGETS[key.target].features:
            able = " or ".join(name for name, can in TARGETS.items() if can.features.issuperset(needed))
            raise UsageError(
                f"The {key.target} target does not run {feature}, as this model needs. Use --target {able}."
            )
        if not key.plugins:
            raise UsageError(f"TensorRT runs {feature} in lmkiln's plugins, which --no-plugins leaves out.")


def check_tunable(keys: Sequence[PlanKey]) -> None:
    if not any(key.plugins and is_local(key.arch) for key in keys):
        raise UsageError(
            "--tune times kernels on this machine's GPU, so it needs a cuda or tensorrt plan for that card."
        )


def with_fastest_products(key: PlanKey, graph: ir.Graph) -> PlanKey:
    """What `--dtype auto` adds once the weights are known: on a CPU, grouped weights need int8 products for speed."""
    grouped = any(isinstance(linear.op.format, GroupedIntegers | Fp4) for linear in linears_of(graph))
    return replace(key, int8_products=grouped and TARGETS[key.target].int8_products)


def _automatic(architectures: Sequence[str]) -> list[str]:
    if architectures:
        return [target for target in ("cuda", "ascend") if any(_is_for(target, arch) for arch in architectures)]
    return ["cuda" if local_gpu() else "ascend" if chips.local_chip() else "onnx"]


def _is_for(target: str, arch: str) -> bool:
    return bool(TARGETS[target].architectures) and arch.startswith("Ascend") == (target == "ascend")


def _architectures(target: str, given: Sequence[str]) -> Sequence[str | None]:
    can = TARGETS[target]
    if not can.architectures:
        return [None]
    requested = [arch for arch in given if _is_for(target, arch)]
    if target == "ascend":  # its graphs run on any chip, so the default needs no warning
        for chip in requested:
            chips.require_supported(chip)
        return requested or [chips.local_chip() or chips.DEFAULT_CHIP]
    if not requested and not local_gpu():
        log.warning("No GPU here and no --arch: building %s for %s.", target, ", ".join(can.default_architectures))
        return can.default_architectures
    requested = requested or [local_architecture().name]
    for arch in requested:
        reason = "TensorRT dropped sm_70 (V100) in 10.5: use --target cuda." if arch == "sm_70" else ""
        _require(target, "--arch", arch, can.architectures, reason)
    return requested


def _with_engines(given: Sequence[str], plugins: bool) -> Sequence[str]:
    """For a fleet that also gets `cuda` plans: the cards that TensorRT can build for here, if there are any."""
    cards, refusals = [arch for arch in given if arch in ARCHITECTURES], {}
    for arch in cards:
        try:
            _architectures("tensorrt", [arch])
            library_for(arch, plugins)
        except UsageError as refusal:
            refusals[arch] = refusal
    if refusals.keys() == set(cards):
        return given
    for arch, reason in refusals.items():
        log.warning("%s gets a cuda plan and no engine. %s", arch, reason)
    return [arch for arch in given if arch not in refusals]


def dtypes_of(target: str, arch: str | None) -> list[str]:
    lacks_bfloat16 = arch in ARCHITECTURES and not ARCHITECTURES[arch].has_bfloat16
    return [dtype for dtype in TARGETS[target].dtypes if not (dtype == "bfloat16" and lacks_bfloat16)]


def _settle_dtype(target: str, arch: str | None, requested: str, checkpoint_dtype: str) -> str:
    offered = dtypes_of(target, arch)
    if requested == "auto":
        return "bfloat16" if checkpoint_dtype == "bfloat16" and "bfloat16" in offered else offered[0]
    _require(f"{target} ({arch})" if arch else target, "--dtype", requested, offered)
    return requested


def _require(target: str, flag: str, value: Any, offered: Sequence[Any], reason: str = "") -> None:
    if value not in offered:
        choices = ", ".join(map(str, offered))
        raise UsageError(f"The {target} target has no {flag} {value}. It has: {choices}. {reason}".rstrip())
