"""A mixture of experts in CANN's routing operators and its grouped matmul."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from lmkiln.artifacts.formats.int4 import Int4
from lmkiln.artifacts.formats.int8 import Int8
from lmkiln.artifacts.plans import SMALLEST_TOTAL
from lmkiln.artifacts.programs.ascend import ByExpert
from lmkiln.compiler.backends.ascend.air import IntList, Tensor
from lmkiln.compiler.backends.ascend.operators import Operators
from lmkiln.compiler.backends.ascend.weights import Weights
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.ops.experts import ROUTED

FEWEST_ROUTED = 3  # experts in a group, for MoeGatingTopK
_NO_SCORE = -1e30  # a logit
_BY_BEST_TWO = 1  # a value of `group_select_mode`
_NORM_TYPES = {"softmax": 0, "sigmoid": 1}
_RUNNING_SUMS, _COUNTS = 0, 1  # how `expert_tokens_num_type` and `group_list_type` list the experts' rows
_INT8_RESULTS = {"float16": 0, "bfloat16": 1}  # GroupedMatmul's `dtype`, which is -1 for other inputs


def route(op: Operators, kind: ops.Route, x: Tensor, weight: Tensor, *vectors: Tensor) -> list[Tensor]:
    """The operands are float32. The operator normalises in some modes only, so the weights are made from its scores."""
    bias, correction, scales = kind.split_vectors(vectors)
    logits = op.matmul(op.cast(x, "float32"), weight, *bias)
    if (missing := FEWEST_ROUTED - weight.shape[0]) > 0:  # as for a shared expert's gate. The extra ones score 0
        floors = op.constant([0] * weight.shape[0] + [_NO_SCORE] * missing, "float32")
        logits = op.binary("Add", op.pad(logits, axis=1, before=0, after=missing), floors)
    chosen = (x.shape[0], kind.top_k)
    _, choices, scores = op.add(
        "MoeGatingTopK",
        {"x": logits, "bias": correction[0] if correction else None},
        {"y": ("float32", chosen), "expert_idx": ("int32", chosen), "y2": ("float32", logits.shape)},
        k=kind.top_k,
        k_group=kind.top_groups,
        group_count=kind.groups,
        group_select_mode=_BY_BEST_TWO,
        renorm=0,
        norm_type=_NORM_TYPES[kind.score],
        out_flag=True,
        routed_scaling_factor=1.0,
        eps=SMALLEST_TOTAL,
    )
    weights = op.gather_by_row(scores, choices)
    if kind.normalise:
        total = op.binary("Add", op.sum(weights, axis=1), op.constant(SMALLEST_TOTAL, "float32"))
        weights = op.binary("RealDiv", weights, op.reshape(total, x.shape[0], 1))
    if scales:
        weights = op.binary("Mul", weights, op.gather(scales[0], choices, axis=0))
    return [choices, op.cast(op.scale(weights, kind.scale), x.dtype)]


def experts(
    op: Operators, weights: Weights, kind: ops.Experts, sources: Sequence[ir.Value], value: Callable[[ir.Value], Tensor]
) -> Tensor:
    x, choices, shares = map(value, sources[:3])
    stored, count = kind.split_operands(sources[3:]), kind.count
    local = op.binary("Sub", choices, value(stored.first[0])) if stored.first else choices
    below = op.binary("LessEqual", local, op.constant(-1), "bool")
    elsewhere = op.binary("LogicalOr", below, op.binary("Greater", local, op.constant(count - 1), "bool"))
    # The experts that are not here become one more, which sorts last and is never multiplied.
    local = op.select(elsewhere, op.constant(count), local)
    rows, places, counts = _dispatch(op, x, local, count + 1)
    counts = op.gather(counts, op.constant(range(count)), axis=0)

    def for_each_row(by_expert: Tensor) -> Tensor:
        owners = op.binary("Minimum", _sorted_choices(op, local, count + 1), op.constant(count - 1))
        return op.gather(by_expert, owners, axis=0)

    def project(linear: ops.Linear, x: Tensor, operands: Sequence[ir.Value], stacks: int) -> Tensor:
        """The bias is added apart, as GroupedMatmul would add W8A8's to the integer sums."""
        parts, bias = linear.split_operands(operands)
        product = _linear(op, weights, linear, x, counts, parts, stacks)
        if not bias:
            return product
        return op.binary("Add", product, for_each_row(weights.by_expert(op, bias, "dense", ByExpert(count, stacks, 0))))

    if stored.orders:
        rows = op.gather_by_row(rows, for_each_row(value(stored.orders[0])))
    hidden = op.glu(kind.glu, project(kind.gate_up, rows, stored.gate_up, stacks=2))
    results = project(kind.down, hidden, stored.down, stacks=1)
    return _combine(op, results, op.reshape(places, *choices.shape), shares, elsewhere)


def _dispatch(op: Operators, x: Tensor, choices: Tensor, count: int) -> list[Tensor]:
    """A row for each choice, sorted by expert; the place of each choice among them; and each expert's count."""
    outputs = {
        "expanded_x": (x.dtype, (ROUTED, x.shape[1])),
        "expanded_row_idx": ("int32", (ROUTED,)),
        "expert_tokens_count_or_cumsum": ("int64", (count,)),
        "expanded_scale": ("float32", (ROUTED,)),
    }
    return op.add(
        "MoeInitRoutingV3",
        {"x": x, "expert_idx": choices, "scale": None, "offset": None},
        outputs,
        active_num=-1,
        expert_capacity=-1,
        expert_num=count,
        drop_pad_mode=0,
        expert_tokens_num_type=_COUNTS,
        expert_tokens_num_flag=True,
        quant_mode=-1,
        active_expert_range=IntList([0, count]),
        row_idx_type=0,
    )[:3]


def _sorted_choices(op: Operators, choices: Tensor, count: int) -> Tensor:
    """The expert of each dispatched row, found by dispatching the choices themselves."""
    column = op.reshape(choices, ROUTED, 1)
    rows, _, _ = _dispatch(op, op.cast(column, "float32"), column, count)
    return op.reshape(op.cast(rows, "int32"), ROUTED)


def _linear(
    op: Operators,
    weights: Weights,
    kind: ops.Linear,
    x: Tensor,
    counts: Tensor,
    parts: Sequence[ir.Value],
    stacks: int,
) -> Tensor:
    def bound(layout: str, *sources: ir.Value, axis: int = 0) -> Tensor:
        return weights.by_expert(op, sources, layout, ByExpert(counts.shape[0], stacks, axis))

    match kind.format:
        case Int4(group_size=group_size):
            # With groups, CANN documents only symmetric codes. The zero points' share is a second, small product.
            codes, scales = bound("signed_codes", parts[0], axis=1), bound("dense", parts[1])
            symmetric = {"antiquant_scale0": scales, "antiquant_offset0": op.zeros(scales.dtype, *scales.shape)}
            product = _grouped_matmul(op, x, codes, counts, x.dtype, **symmetric)
            sums = op.sum(op.reshape(op.cast(x, "float32"), ROUTED, x.shape[1] // group_size, group_size), axis=2)
            offsets = _grouped_matmul(op, sums, bound("signed_offsets", *parts[1:], axis=1), counts, "float32")
            return op.cast(op.binary("Add", op.cast(product, "float32"), offsets), x.dtype)
        case Int8():
            levels, steps = op.round_to_int8(x)
            scales = bound("dense" if x.dtype == "bfloat16" else "float32", parts[1])  # as the result's type dictates
            codes = bound("dense", parts[0])
            return _grouped_matmul(op, levels, codes, counts, x.dtype, scale0=scales, per_token_scale=steps)
    weight = bound(kind.format.dequantised_layout if kind.quantised else "dense", *parts)
    return _grouped_matmul(op, x, weight, counts, x.dtype)


def _grouped_matmul(op: Operators, x: Tensor, weight: Tensor, counts: Tensor, dtype: str, **given: Tensor) -> Tensor:
    """The weight is [experts, inputs, outputs]. Rows that `counts` leaves over are undefined in the result."""
    halves = x.dtype if x.dtype == "bfloat16" else "float16"
    # These ports are lists. One that is not used holds an empty tensor, of the type that Huawei's exporter gives it.
    lists = {
        "bias0": {"int8": "int32", "float16": "float16"}.get(x.dtype, "float32"),
        "scale0": "uint64",
        "offset0": "float32",
        "antiquant_scale0": halves,
        "antiquant_offset0": halves,
    }
    filled = {port: given.get(port) or op.zeros(empty, 0) for port, empty in lists.items()}
    return op.add(
        "GroupedMatmul",
        {"x0": x, "weight0": weight, **filled, "group_list": counts, "per_token_scale": given.get("per_token_scale")},
        {"y0": (dtype, (ROUTED, weight.shape[2]))},
        split_item=3,  # the result is one tensor
        dtype=_INT8_RESULTS[dtype] if x.dtype == "int8" else -1,
        transpose_weight=False,
        transpose_x=False,
        group_type=0,  # the groups divide the rows
        group_list_type=_COUNTS if weight.shape[0] > 1 else _RUNNING_SUMS,  # it takes no single count
        act_type=0,
        tuning_config=IntList([0]),
    )[0]


def _combine(op: Operators, results: Tensor, places: Tensor, shares: Tensor, elsewhere: Tensor) -> Tensor:
    """Each token's weighted sum of its rows. MoeFinalizeRouting would add the undefined ones, which may be NaN."""
    rows = op.cast(op.gather(results, places, axis=0), "float32")
    weighted = op.binary("Mul", rows, op.reshape(op.cast(shares, "float32"), *places.shape, 1))
    own = op.select(op.reshape(elsewhere, *places.shape, 1), op.constant(0, "float32"), weighted)
    return op.cast(op.sum(own, axis=1), results.dtype)
