"""The IR's ops. Importing this package registers them all by name."""

from lmkiln.compiler.ir.ops.adapters import AdaptedLinear, LowRankUpdate
from lmkiln.compiler.ir.ops.attention import Attention, CachedAttention, PagedAttention, Rotary, TileAttention
from lmkiln.compiler.ir.ops.base import Composite, Op
from lmkiln.compiler.ir.ops.basic import (
    GELU,
    GLU,
    Add,
    Concat,
    Gate,
    Gather,
    GatherShard,
    LayerInput,
    LearntScale,
    Permute,
    Scale,
    SoftCap,
    Split,
)
from lmkiln.compiler.ir.ops.collective import AllGather, AllReduce, Collective
from lmkiln.compiler.ir.ops.experts import Combine, Dispatch, Experts, GroupedLinear
from lmkiln.compiler.ir.ops.linear import CappedLinear, GatedLinear, Linear
from lmkiln.compiler.ir.ops.norm import AddRMSNorm, BareRMSNorm, LayerNorm, RMSNorm
from lmkiln.compiler.ir.ops.recurrent import CausalConv, DeltaNet, DeltaRule
from lmkiln.compiler.ir.ops.routing import Route
from lmkiln.compiler.ir.ops.vision import (
    AddInterpolated,
    AddPositions,
    GroupAttention,
    JoinFeatures,
    Patches,
    PixelShuffle,
    ScaledAdd,
    Splice,
)

__all__ = [
    "GELU",
    "GLU",
    "AdaptedLinear",
    "Add",
    "AddInterpolated",
    "AddPositions",
    "AddRMSNorm",
    "AllGather",
    "AllReduce",
    "Attention",
    "BareRMSNorm",
    "CachedAttention",
    "CappedLinear",
    "CausalConv",
    "Collective",
    "Combine",
    "Composite",
    "Concat",
    "DeltaNet",
    "DeltaRule",
    "Dispatch",
    "Experts",
    "Gate",
    "GatedLinear",
    "Gather",
    "GatherShard",
    "GroupAttention",
    "GroupedLinear",
    "JoinFeatures",
    "LayerInput",
    "LayerNorm",
    "LearntScale",
    "Linear",
    "LowRankUpdate",
    "Op",
    "PagedAttention",
    "Patches",
    "Permute",
    "PixelShuffle",
    "RMSNorm",
    "Rotary",
    "Route",
    "Scale",
    "ScaledAdd",
    "SoftCap",
    "Splice",
    "Split",
    "TileAttention",
]
