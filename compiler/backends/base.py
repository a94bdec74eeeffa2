"""What every backend offers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from lmkiln.artifacts.plans import Plan, PlanKey
from lmkiln.compiler.ir.evaluator import Progress
from lmkiln.compiler.ir.fused import Fused


@dataclass(frozen=True)
class LoweringJob:
    key: PlanKey
    context: int  # tokens in the longest sequence
    scratch: Path
    progress: Progress
    tune: bool = False  # whether to time tilings on this machine's card


@dataclass(frozen=True)
class Lowered:
    plan: Plan
    files: dict[str, bytes]
    ops: dict[str, int]  # how many of each op or plugin it holds
    built_with: dict[str, str]  # library -> version


@dataclass(frozen=True)
class Backend:
    fusions: frozenset[type[Fused]]
    check: Callable[[ir.Graph, PlanKey], None]  # refuses, before the long work, whatever `lower` could not do
    lower: Callable[[ir.Graph, LoweringJob], Lowered]  # takes one rank's graph
    embeds_weights: bool = False  # in its files, which ranks of equal shapes therefore cannot share
