"""A Gated DeltaNet layer, from its projections to its gated output. recurrent/delta_net.cuh draws the launches."""

import math
from dataclasses import replace

from lmkiln.artifacts.formats.base import Float
from lmkiln.artifacts.programs.cuda import MAX_ROWS, ROWS, SEQUENCES, Extent, Launch, Routine, Variant, scratch_after
from lmkiln.artifacts.recurrent import LENGTH_EPSILON, DeltaNetSpec
from lmkiln.plugins.cuda.codegen import Constant, KernelSet
from lmkiln.plugins.ops.gemm import choose_config
from lmkiln.plugins.ops.gemm_configs import GemmShape

MAX_HEAD_DIM = 128  # a block holds a head's matrix in its registers
MAX_TAPS = 8

_ROW_LIMITS = (1, 8, 64, 256, None)
_TOKENS = 32  # in a chunk
_SOLVED_BYTES = 4 * _TOKENS + 16
_CONV_WARPS = 4
_DECODE_RUNS = 8
_STEP = ("positions", "query_starts", "state_slots")
_RATES = ("log_rates", "step_biases")
_CHUNKS = Extent(factors={ROWS: 1, SEQUENCES: _TOKENS}, divisor=_TOKENS)
_EACH_SEQUENCE = Extent(factors={SEQUENCES: 1})


def gates_gemm(spec: DeltaNetSpec, hidden: int) -> GemmShape:
    """The small linear `ba`, to each head's write strength and decay."""
    return GemmShape(2 * spec.value_heads, hidden, Float())


def delta_net(kernels: KernelSet, spec: DeltaNetSpec, hidden: int) -> Routine:
    """It takes the inputs of the IR's `DeltaNet`, with the weight of `ba` laid out for `gates_gemm`."""
    conv, decode, gates = _conv(kernels, spec), _decode(kernels, spec), gates_gemm(spec, hidden)
    prefill = _solve(kernels, spec), _scan(kernels, spec)
    row_bytes = {"ba": 2 * gates.n, "qkv": 2 * sum(spec.widths), "solved": _SOLVED_BYTES * spec.value_heads}
    variants = []
    for limit in _ROW_LIMITS:
        product = choose_config(kernels.architecture, gates, limit).variant(kernels, gates, limit)
        [launch] = (each.renamed("out", "ba") for each in product.launches)
        sizes = {name: size * (limit or MAX_ROWS) for name, size in row_bytes.items()}
        scratch, end = scratch_after(product.workspace_bytes, sizes)
        mixed = Variant((launch, conv, *prefill, decode), limit, workspace_bytes=end, scratch=scratch)
        variants += [replace(mixed, launches=(launch, conv, decode), decode_only=True), mixed]
    inputs = ("x", "weights", "qkvz", "conv_pool", "delta_pool", *_STEP, "taps", *_RATES, "gain")
    slots = inputs.index("state_slots")
    return Routine(inputs, {"out": spec.widths[2]}, {ROWS: (0, 0), SEQUENCES: (slots, 0)}, tuple(variants))


def _conv(kernels: KernelSet, spec: DeltaNetSpec) -> Launch:
    return kernels.launch(
        "recurrent/causal_conv.cuh",
        _config(spec, TAPS=spec.taps, WARPS=_CONV_WARPS, LENGTH_EPSILON=LENGTH_EPSILON),
        [math.ceil((2 * spec.key_heads + spec.value_heads) / _CONV_WARPS), _CHUNKS],
        32 * _CONV_WARPS,
        ["qkvz", "conv_pool", *_STEP, "taps", "qkv", SEQUENCES],
    )


def _decode(kernels: KernelSet, spec: DeltaNetSpec) -> Launch:
    return kernels.launch(
        "recurrent/delta_decode.cuh",
        _config(spec, RUNS=_DECODE_RUNS),
        [spec.value_heads, _EACH_SEQUENCE],
        _DECODE_RUNS * spec.value_dim // 4,
        ["qkv", "qkvz", "ba", "delta_pool", *_STEP, *_RATES, "gain", "out"],
        4 * ((2 * _DECODE_RUNS + 1) * spec.value_dim + _DECODE_RUNS),
        blocks_per_sm=2,
    )


def _solve(kernels: KernelSet, spec: DeltaNetSpec) -> Launch:
    return kernels.launch(
        "recurrent/delta_solve.cuh",
        _config(spec),
        [spec.value_heads, _CHUNKS],
        32,
        ["qkv", "ba", *_STEP, *_RATES, "solved", SEQUENCES],
        2 * _shared_heads(spec.key_dim) + 4 * _TOKENS * (_TOKENS + 6),
    )


def _scan(kernels: KernelSet, spec: DeltaNetSpec) -> Launch:
    stages = 2 if kernels.architecture.number >= 80 else 1  # older cards' copies are not asynchronous
    stage = 2 * _shared_heads(spec.key_dim) + 2 * _shared_heads(spec.value_dim) + _TOKENS * _SOLVED_BYTES
    return kernels.launch(
        "recurrent/delta_scan.cuh",
        _config(spec, STAGES=stages),
        [spec.value_heads, _EACH_SEQUENCE],
        2 * spec.value_dim,
        ["qkv", "qkvz", "solved", "delta_pool", *_STEP, "gain", "out"],
        stages * stage + 4 * _TOKENS * (spec.value_dim + 4),
    )


def _shared_heads(columns: int) -> int:
    """Bytes of a chunk's `Padded` heads."""
    return _TOKENS * (2 * columns + 16)


def _config(spec: DeltaNetSpec, **more: Constant) -> dict[str, Constant]:
    return {
        "KEY_HEADS": spec.key_heads,
        "VALUE_HEADS": spec.value_heads,
        "KEY_DIM": spec.key_dim,
        "VALUE_DIM": spec.value_dim,
        "EPSILON": spec.epsilon,
        "READ_SCALE": spec.key_dim**-0.5,
        **more,
    }
