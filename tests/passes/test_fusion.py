import onnx_ir as ir
import pytest
import torch

import lmkiln
from lmkiln.calibration_data import corpus
from lmkiln.compiler.ir import graph as graphs
from lmkiln.compiler.ir.evaluator import Evaluator
from lmkiln.compiler.ir.fused import AddRMSNorm, RotaryPagedAttention, W4A16SwiGLU
from lmkiln.compiler.ir.weights import Spill
from lmkiln.passes.fusion import fuse
from lmkiln.passes.quantise.awq import Awq
from lmkiln.passes.quantise.rounding import round_to_nearest
from lmkiln.source import SourceModel
from tests.support import models

CPU = torch.device("cpu")
FUSIONS = {AddRMSNorm, RotaryPagedAttention, W4A16SwiGLU}


def quietly(share):
    assert 0 <= share <= 1


def graph_of(folder):
    return SourceModel.open(str(folder)).graph(False, CPU)


def logits_of(graph):
    return next(Evaluator([models.some_tokens(40)], CPU).logits(graph))


def node_named(graph, name):
    return next(node for node in graph if node.name == name)


@pytest.mark.parametrize("family", models.FAMILIES)
def test_fusion_keeps_the_meaning(checkpoint, tmp_path, family):
    graph = round_to_nearest(graph_of(checkpoint(family)), Awq(32), Spill(tmp_path), CPU, quietly)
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
    assert [node.op_type for node in fused] == ["Gather", "RMSNorm", *layer, *layer, "Gather", "Linear"]
    torch.testing.assert_close(logits_of(fused), logits_of(graph))


def test_fusion_leaves_attention_alone_where_q_and_k_differ(checkpoint):
    graph = graph_of(checkpoint("qwen3"))
    node_named(graph, "layers.0.k_norm").attributes.add(ir.AttrFloat32("epsilon", 0.5))
    attentions = [node.op_type for node in fuse(graph, FUSIONS) if "Attention" in node.op_type]
    assert attentions == ["PagedAttention", "RotaryPagedAttention"]


def test_the_check_names_the_stage_and_the_node(checkpoint):
    graph = graph_of(checkpoint())
    node_named(graph, "layers.1.o").replace_input_with(1, graph.initializers["layers.1.down.weight"])
    with pytest.raises(lmkiln.CheckError, match=r"after a bad pass: layers\.1\.o"):
        graphs.check(graph, "a bad pass")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_calibration_text_as_people_save_it(checkpoint, tmp_path, encoding, newline):
    tokenizer, text = SourceModel.open(str(checkpoint())).tokenizer, "窑 kiln\n" * 20
    (tmp_path / "text").write_text(text, encoding, newline=newline)
    ids = tokenizer.encode(text)
    assert corpus.calibration_samples(tokenizer, tmp_path / "text", 2, 50) == [ids[:50], ids[50:100]]


@pytest.mark.parametrize(
    ("content", "expected"), [(b"", "too few"), (b"ten tokens", "too few"), (b"caf\xe9 " * 50, "UTF-8")]
)
def test_calibration_text_that_cannot_serve(checkpoint, tmp_path, content, expected):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(lmkiln.UsageError, match=expected):
        lmkiln.compile(checkpoint(), tmp_path / "out", quant="awq", calib=tmp_path / "text")
