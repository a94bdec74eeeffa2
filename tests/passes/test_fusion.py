import onnx_ir as ir
import pytest
import torch

import lmkiln
from lmkiln.artifacts.formats import FORMATS
from lmkiln.compiler.ir import graph as graphs
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.weights import Spill
from lmkiln.passes.fusion import fuse
from lmkiln.passes.quantise.awq import Awq
from lmkiln.passes.quantise.rounding import round_to_nearest
from tests.support import models
from tests.support.graphs import CPU, graph_of, logits_of, node_named, quietly

FUSIONS = {ops.AddRMSNorm, ops.Attention, ops.GatedLinear}


@pytest.mark.parametrize("family", models.FAMILIES)
def test_fusion_keeps_the_meaning(checkpoint, tmp_path, family):
    graph = round_to_nearest(graph_of(checkpoint(family)), Awq.in_groups(32), Spill(tmp_path), CPU, quietly)
    fused = fuse(graph, FUSIONS)
    graphs.check(fused, "fusion")
    layer = [
        "W4A16Linear",
        "RotaryPagedAttention",
        "W4A16Linear",
        "AddRMSNorm",
        "W4A16SwiGLU",
        "W4A16Linear",
        "AddRMSNorm",
    ]
    assert labels(fused) == ["Gather", "RMSNorm", *layer, *layer, "Gather", "Linear"]
    torch.testing.assert_close(logits_of(fused), logits_of(graph))


def labels(graph):
    return [graphs.op_of(node).label for node in graph]


def test_a_backend_with_no_kernel_for_attention_gets_its_parts(checkpoint):
    graph = graph_of(checkpoint("qwen3"))
    expanded = fuse(graph, ())
    graphs.check(expanded, "fusion")
    assert labels(expanded)[3:9] == ["Split", "RMSNorm", "Rotary", "RMSNorm", "Rotary", "PagedAttention"]
    assert graphs.caches_of(expanded) == graphs.caches_of(graph)
    torch.testing.assert_close(logits_of(expanded), logits_of(graph))


def small_graph(format=FORMATS["int4_g32"], gain=64, exposed=False):
    """A linear, a GLU, a residual sum and a norm. `exposed` gives the linear's output a second consumer."""
    builder = graphs.GraphBuilder("small")
    x = builder.input("x", ("tokens", 64), ir.DataType.FLOAT)
    parts = [builder.weight(name, *part, None) for name, part in format.parts(128, 64).items()]
    gate_up = builder.apply("gate_up", ops.Linear(format), x, *parts)
    total = builder.apply("sum", ops.Add(), builder.apply("glu", ops.GLU(), gate_up), x)
    normalised = builder.apply("norm", ops.RMSNorm(1e-6), total, builder.weight("gain", (gain,), torch.float32, None))
    builder.graph.outputs.extend([normalised, gate_up] if exposed else [normalised])
    return builder.graph


@pytest.mark.parametrize(
    ("changes", "kinds", "expected"),
    [
        ({}, FUSIONS, ["W4A16SwiGLU", "AddRMSNorm"]),
        ({}, {ops.AddRMSNorm}, ["W4A16Linear", "SwiGLU", "AddRMSNorm"]),
        ({"format": FORMATS["float"]}, FUSIONS, ["Linear", "SwiGLU", "AddRMSNorm"]),
        ({"exposed": True}, FUSIONS, ["W4A16Linear", "SwiGLU", "AddRMSNorm"]),
        ({"gain": 32}, FUSIONS, ["W4A16SwiGLU", "Add", "RMSNorm"]),
    ],
    ids=["both", "a backend without the kernel", "cuBLAS", "a second consumer", "a norm of each head"],
)
def test_what_does_not_match_a_pattern_is_left_alone(changes, kinds, expected):
    assert labels(fuse(small_graph(**changes), kinds)) == expected


def test_the_check_names_the_stage_and_the_node(checkpoint):
    graph = graph_of(checkpoint())
    node_named(graph, "layers.1.o").replace_input_with(1, graph.initializers["layers.1.down.weight"])
    with pytest.raises(lmkiln.CheckError, match=r"after a bad pass: layers\.1\.o"):
        graphs.check(graph, "a bad pass")
