"""Lowers a vision tower to each target."""

import importlib
from dataclasses import dataclass

import onnx_ir as ir

from lmkiln.artifacts import serde
from lmkiln.artifacts.plans import ENGINE_FILE, ONNX_FILE, PROGRAM_FILE, Binding
from lmkiln.artifacts.vision import TowerCall, TowerProgram
from lmkiln.compiler.backends.base import LoweringJob
from lmkiln.compiler.backends.onnx import backend as onnx
from lmkiln.compiler.backends.onnx.lowering import PAGE_SIZE
from lmkiln.compiler.backends.tensorrt import backend as tensorrt
from lmkiln.compiler.backends.tensorrt.lowering import PluginFreeLowering, PluginLowering
from lmkiln.compiler.ir.graph import inputs_of, name_of, op_of, to_bytes

_GPU_TILES = 16  # more than a step's tokens can hold, at the usual 256 a tile
_USUAL_TILES = 7  # a photograph's grid of 3 x 2, and its thumbnail
_ONNX_TILES = 4  # each tile's scores are all in memory at once


@dataclass(frozen=True)
class LoweredTower:
    weights: dict[str, Binding]
    max_tiles: int  # in one run
    files: dict[str, bytes]


def lower_tower(tower: ir.Graph, job: LoweringJob) -> LoweredTower:
    if job.key.target == "ascend":
        return importlib.import_module("lmkiln.compiler.backends.ascend.tower").lower_tower(tower, job)
    return {"cuda": _cuda, "onnx": _onnx, "tensorrt": _tensorrt}[job.key.target](tower, job)


def _cuda(tower: ir.Graph, job: LoweringJob) -> LoweredTower:
    calls = []
    for node in tower:
        inputs, outputs = tuple(map(name_of, inputs_of(node))), tuple(map(name_of, node.outputs))
        calls.append(TowerCall(node.op_type, inputs, outputs, vars(op_of(node))))
    weights = {name: Binding("dense", (name,)) for name in tower.initializers}
    return LoweredTower(weights, _GPU_TILES, {PROGRAM_FILE: serde.encode(TowerProgram(tuple(calls)))})


def _onnx(tower: ir.Graph, job: LoweringJob) -> LoweredTower:
    lowering = onnx.OnnxLowering(tower, job.key, PAGE_SIZE, {})
    model = to_bytes(lowering.run())
    return LoweredTower(lowering.bindings, _ONNX_TILES, {ONNX_FILE: model})


def _tensorrt(tower: ir.Graph, job: LoweringJob) -> LoweredTower:
    """Standard layers either way. As in the decoder's engine, the weights are inputs unless it is for other hosts."""
    lowering = (PluginLowering if job.key.plugins else PluginFreeLowering)(tower, job.key)
    engine, _ = tensorrt.build(lowering.run(), {"tiles": (1, _USUAL_TILES, _GPU_TILES)}, job, 0)
    weights = lowering.kernels.weights if isinstance(lowering, PluginLowering) else {}
    return LoweredTower(weights, _GPU_TILES, {ENGINE_FILE: engine})
