"""The backend interface, and helpers that backends share."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from lmkiln.artifacts.formats import LAYOUTS
from lmkiln.artifacts.formats.base import WeightFormat
from lmkiln.artifacts.plans import ADAPTER_SLOTS, DTYPES, WINDOW_TABLE, Plan, PlanKey, TensorSpec
from lmkiln.compiler.ir.evaluator import Progress
from lmkiln.compiler.ir.graph import caches_of, name_of, shape_of, states_of, weight_of
from lmkiln.compiler.ir.ops.base import Composite, Shape

WINDOW_TABLE_SPEC = TensorSpec("int32", ("sequences", "window_table_width"))


@dataclass(frozen=True)
class LoweringJob:
    key: PlanKey
    context: int  # tokens in the longest sequence
    scratch: Path
    progress: Progress
    tune: bool = False  # whether to time GEMM configs on this machine's card


@dataclass(frozen=True)
class Lowered:
    plan: Plan
    files: dict[str, bytes]
    ops: dict[str, int]  # how many of each op or plugin it holds
    built_with: dict[str, str]  # library -> version
    features: frozenset[str] = frozenset()  # what its files require of a runtime, beside what the plan shows

    @property
    def requires(self) -> set[str]:
        return self.plan.features | self.features

    def also_requiring(self, features: Iterable[str]) -> "Lowered":
        return replace(self, features=self.features.union(features))


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A target's compiler. It lowers any graph: one rank's share of a decoder, or a vision tower."""

    composites: frozenset[type[Composite]] = frozenset()  # the fused ops that it has kernels for
    check: Callable[[ir.Graph, PlanKey], None]  # refuses, before the long work, whatever `lower` could not do
    lower: Callable[[ir.Graph, LoweringJob], Lowered]
    packs: Callable[[PlanKey, WeightFormat], bool]  # whether it has an operator for a format, or must dequantise it
    has_fp8: Callable[[PlanKey], bool] = lambda key: False  # whether it multiplies FP8 activations
    tools: Callable[[PlanKey], list[object]]  # identifies what it builds with, so that a change makes its plans stale
    gathers_early: bool = False  # whether its last layer may run on the rows of the logits alone
    embeds_weights: bool = False  # in its files, which ranks of equal shapes therefore cannot share


def make_plan(graph: ir.Graph, key: PlanKey, **fields: Any) -> Plan:
    """A plan with the graph's inputs and outputs."""

    def specs(values: Iterable[ir.Value]) -> dict[str, TensorSpec]:
        return {name_of(value): TensorSpec(dtype_of(value, key.dtype), shape_of(value)) for value in values}

    states = states_of(graph)
    pools = {*caches_of(graph), *states}
    inputs = specs(value for value in graph.inputs if value.name not in pools and shape_of(value)[0] != ADAPTER_SLOTS)
    if fields.get("window"):
        inputs[WINDOW_TABLE] = WINDOW_TABLE_SPEC
    return Plan(inputs=inputs, outputs=specs(graph.outputs), states=states, **fields)


def dtype_of(value: ir.Value, floats: str) -> str:
    """The type that a plan gives a value of the IR, whose floats are all float32."""
    assert value.dtype is not None
    return floats if value.dtype == ir.DataType.FLOAT else value.dtype.name.lower()


def count_ops(labels: Iterable[str]) -> dict[str, int]:
    return dict(Counter(labels).most_common())


def laid_out_blank(layout: str, dtype: str, sources: Iterable[ir.Value]) -> torch.Tensor:
    """The shape and type that a layout gives these weights, as a tensor on the meta device."""
    return _laid_out_blank(layout, dtype, *((shape_of(x), weight_of(x).torch_dtype) for x in sources))


@functools.cache
def _laid_out_blank(layout: str, dtype: str, *sources: tuple[Shape, torch.dtype]) -> torch.Tensor:
    blanks = (torch.empty(shape, dtype=stored, device="meta") for shape, stored in sources)
    return LAYOUTS[layout](DTYPES[dtype], *blanks)
