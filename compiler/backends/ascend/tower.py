"""A vision tower as one CANN graph."""

import onnx_ir as ir

from lmkiln.artifacts.programs.ascend import ENCODE
from lmkiln.compiler.backends.ascend.assembly import Assembly
from lmkiln.compiler.backends.ascend.limits import check_limits
from lmkiln.compiler.backends.base import LoweringJob
from lmkiln.compiler.backends.towers import LoweredTower

_MAX_TILES = 16


def lower_tower(graph: ir.Graph, job: LoweringJob) -> LoweredTower:
    check_limits(graph, job.key)
    assembly = Assembly(graph, job, (ENCODE,))
    return LoweredTower(assembly.weights.bindings, _MAX_TILES, assembly.files())
