"""Reads the plans of format version 1 as today's.

An artifact keeps its plans' files as they were written when it gains new plans, so each file is judged by itself.
"""

from dataclasses import dataclass, replace
from typing import Any

from lmkiln.artifacts import plans
from lmkiln.artifacts.images import VISION_FILE, VisionConfig
from lmkiln.artifacts.plans import Plan, TensorSpec
from lmkiln.artifacts.programs.cuda import CUBLAS_LINEAR, Call, Program
from lmkiln.artifacts.reader import Artifact


@dataclass(frozen=True)
class _DecoderPlan:
    image_width: int = 0


@dataclass(frozen=True)
class _TowerCall:
    function: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


@dataclass(frozen=True)
class _TowerProgram:
    calls: tuple[_TowerCall, ...]


def decoder_with_signature(plan: Plan, artifact: Artifact, path: str, dtype: str) -> Plan:
    """Adds a decoder's inputs and outputs, which version 1 left implicit."""
    shapes: dict[str, tuple[str, ...]] = {
        plans.TOKEN_IDS: ("tokens",),
        plans.POSITIONS: ("tokens",),
        plans.QUERY_STARTS: ("sequences_plus_one",),
        plans.PAGE_TABLE: ("sequences", "table_width"),
        plans.LOGIT_ROWS: ("outputs",),
    }
    inputs = {name: TensorSpec("int32", shape) for name, shape in shapes.items()}
    if width := artifact.record(_DecoderPlan, path).image_width:
        inputs[plans.IMAGE_FEATURES] = TensorSpec(dtype, ("tokens", width))
        inputs[plans.IMAGE_MASK] = TensorSpec("int32", ("tokens",))
    logits = TensorSpec(dtype, ("outputs", artifact.manifest.dimensions.vocabulary))
    return replace(plan, inputs=inputs, outputs={plans.LOGITS: logits})


def tower_with_signature(plan: Plan, artifact: Artifact, dtype: str) -> Plan:
    config = artifact.record(VisionConfig, VISION_FILE)
    pixels = TensorSpec("uint8", ("tiles", config.tiling.size, config.tiling.size, 3))
    features = TensorSpec(dtype, ("image_tokens", config.width))
    return replace(plan, inputs={plans.PIXELS: pixels}, outputs={plans.FEATURES: features})


def tower_program(artifact: Artifact, path: str) -> Program:
    """Converts version 1's `cuda` tower, a list of torch ops, to an ordinary program."""
    calls = []
    for call in artifact.record(_TowerProgram, path).calls:
        name = CUBLAS_LINEAR if call.function == "Linear" else call.function
        calls.append(Call(name, call.inputs, call.outputs, attributes=call.attributes))
    return Program({}, tuple(calls))
