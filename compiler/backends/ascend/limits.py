"""What CANN's operators cannot take on Atlas A2 and A3, and the lowering cannot work around."""

import onnx_ir as ir

from lmkiln.artifacts.formats.int4 import Int4
from lmkiln.artifacts.formats.int8 import Int8
from lmkiln.artifacts.plans import PlanKey
from lmkiln.compiler.backends.ascend.experts import FEWEST_ROUTED
from lmkiln.compiler.ir.graph import inputs_of, op_of, shape_of
from lmkiln.compiler.ir.ops.attention import Attention, TileAttention
from lmkiln.compiler.ir.ops.experts import Experts
from lmkiln.compiler.ir.ops.linear import Linear
from lmkiln.compiler.ir.ops.routing import Route
from lmkiln.compiler.ir.ops.vision import Patches
from lmkiln.errors import UsageError

_LONGEST_ROW = 65535
_HEAD_ALIGNMENT = 16
_LARGEST_HEAD = 512
_MOST_HEADS = 256
_LARGEST_GROUP = 64  # query heads to one KV head
_MOST_EXPERTS = 1024  # on one NPU
_ROUTER_SLOTS = 2048  # for all the groups of experts, each rounded up to 32


def check_limits(graph: ir.Graph, key: PlanKey) -> None:
    for node in graph:
        if problem := _problem(node):
            raise UsageError(f"The ascend target cannot take {node.name}: {problem}.")


def _problem(node: ir.Node) -> str | None:
    shapes = tuple(map(shape_of, inputs_of(node)))
    match op_of(node):
        case Linear(format=Int4() | Int8()) if shapes[0][1] > _LONGEST_ROW:
            return (
                f"CANN's quantised matmuls take up to {_LONGEST_ROW} inputs, not {shapes[0][1]}. A higher --tp may help"
            )
        case Attention(spec=spec) if spec.rotary_axes:
            return "it lacks images at native resolution, as Qwen's vision models take them. --text-only does without"
        case Patches(size=size) if shapes[0][1] % size:
            return f"it needs patches that divide a tile, and {size} does not divide {shapes[0][1]}"
        case Attention(spec=spec):
            return _attention_problem(spec.heads, spec.kv_heads, spec.head_dim)
        case TileAttention(heads=heads):
            return _attention_problem(heads, heads, shapes[0][1] // heads)
        case Route(groups=groups, ranks_by_logits=can_be_padded):
            size = shapes[1][0] // groups
            if (size < FEWEST_ROUTED and not can_be_padded) or -(-size // 32) * 32 * groups > _ROUTER_SLOTS:
                return f"CANN's router does not take {groups} groups of {size} experts"
        case Experts() as kind:
            return _experts_problem(kind, shapes[0][1], kind.width(shapes))
    return None


def _experts_problem(kind: Experts, hidden: int, width: int) -> str | None:
    rules = {
        f"up to {_MOST_EXPERTS} experts on an NPU, not {kind.count}": kind.count <= _MOST_EXPERTS,
        f"sides of up to {_LONGEST_ROW}, not {hidden} and {2 * width}": max(hidden, 2 * width) <= _LONGEST_ROW,
    }
    return next((f"CANN's grouped matmul takes {rule}" for rule, holds in rules.items() if not holds), None)


def _attention_problem(heads: int, kv_heads: int, head_dim: int) -> str | None:
    rules = {
        f"a head size that is a multiple of {_HEAD_ALIGNMENT}, not {head_dim}": head_dim % _HEAD_ALIGNMENT == 0,
        f"a head size of up to {_LARGEST_HEAD}, not {head_dim}": head_dim <= _LARGEST_HEAD,
        f"up to {_MOST_HEADS} heads on an NPU, not {heads}": heads <= _MOST_HEADS,
        f"up to {_LARGEST_GROUP} query heads for a KV head, not {heads // kv_heads}": heads
        <= _LARGEST_GROUP * kv_heads,
        f"keys of up to {_LONGEST_ROW} values a token, not {kv_heads * head_dim}": kv_heads * head_dim <= _LONGEST_ROW,
    }
    return next((f"CANN's attention takes {rule}" for rule, holds in rules.items() if not holds), None)
