import onnx_ir as ir
import pytest
import torch

import lmkiln
from lmkiln import corpus
from lmkiln.compiler.ir import graph as graphs
from lmkiln.compiler.ir.evaluator import Evaluator
from lmkiln.compiler.ir.fused import AddRMSNorm, RotaryPagedAttention, W4A16SwiGLU
from lmkiln.compiler.ir.weights import Spill
from lmkiln.passes.awq import awq
from lmkiln.passes.fusion import fuse
from lmkiln.passes.quality import measure_quality
from lmkiln.passes.rounding import Grid, is_quantisable, round_to_nearest
from lmkiln.passes.search import InputStatistics, search_clipping
from lmkiln.passes.sites import find_site
from lmkiln.source import SourceModel
from tests import models

CPU = torch.device("cpu")
FUSIONS = {AddRMSNorm, RotaryPagedAttention, W4A16SwiGLU}
SAMPLES = [models.some_tokens(length, seed=length) for length in (200, 7, 150, 300)]


def quietly(share):
    assert 0 <= share <= 1


def graph_of(folder):
    return SourceModel.open(str(folder)).graph(False, CPU)


def logits_of(graph):
    return next(Evaluator([models.some_tokens(40)], CPU).logits(graph))


def node_named(graph, name):
    return next(node for node in graph if node.name == name)


@pytest.mark.parametrize("family", models.FAMILIES)
def test_folding_scales_into_any_of_the_four_sites_changes_nothing(checkpoint, tmp_path, family):
    graph, spill = graph_of(checkpoint(family)), Spill(tmp_path)
    expected = logits_of(graph)
    linears = list(filter(is_quantisable, graph))
    assert len(linears) == 8
    for linear in linears:
        site, weight = find_site(linear), graphs.inputs_of(linear)[1]
        scales = torch.rand(site.rows.stop - site.rows.start) * 4 + 0.25
        edited = {weight: graphs.weight_of(weight).load() * scales[site.source]}
        for producer in site.weights:
            edited[producer] = graphs.weight_of(producer).load().clone()
            edited[producer][site.rows].movedim(0, -1).div_(scales)
        for value, tensor in edited.items():
            graphs.add_weight(graph, spill.keep(value.name, tensor))
    assert models.worst_row_error(logits_of(graph), expected) < 1e-5


def test_awq_beats_plain_rounding_where_some_channels_are_loud(model, tmp_path_factory):
    def add_outliers(weights):
        for name in (name for name in weights if name.endswith("layernorm.weight")):
            weights[name] /= 2
            weights[name][::16] *= 8

    models.edit_weights(model, add_outliers)
    graph, held_out = graph_of(model), [models.some_tokens(300, seed=9)]
    searched = awq(graph, SAMPLES, 64, Spill(tmp_path_factory.mktemp("awq")), CPU, quietly)
    rounded = round_to_nearest(graph, 64, Spill(tmp_path_factory.mktemp("rtn")), CPU, quietly)
    graphs.check(searched, "awq")
    searched_kl, rounded_kl = (measure_quality(graph, q, held_out, CPU, quietly).kl for q in (searched, rounded))
    assert 0 < searched_kl < 0.5 * rounded_kl


def test_every_ragged_sample_counts():
    batches, statistics = [torch.randn(40, 200), torch.randn(7, 200)], InputStatistics(200, CPU)
    for batch in batches:
        statistics.add(batch)
    x = torch.cat(batches)
    torch.testing.assert_close(statistics.gram(), x.T @ x)
    torch.testing.assert_close(statistics.magnitude, x.abs().sum(0))


def test_clipping_lowers_the_output_error_and_never_raises_a_rows():
    torch.manual_seed(0)
    x, groups = torch.randn(500, 128) @ torch.randn(128, 128), torch.randn(64, 4, 32) ** 3
    plain, clipped = (
        (x @ grid.error(groups).flatten(1).T).square().sum(0)
        for grid in (Grid.around(groups), search_clipping(groups, x.T @ x))
    )
    assert (clipped <= plain * 1.0001).all()
    assert clipped.sum() < 0.95 * plain.sum()


@pytest.mark.parametrize("values", [[0.0, 0.0], [3.0, 4.0], [-4.0, -3.0], [-1e-9, 1e-9], [-1.0, 2.0]])
def test_any_group_rounds_to_within_half_a_step(values):
    groups = torch.linspace(*values, 32).view(1, 1, 32)
    weight = Grid.around(groups).encode(groups)
    assert (weight.dequantise() - groups[0]).abs().max() <= 0.51 * weight.scales.float().item()


@pytest.mark.parametrize("family", models.FAMILIES)
def test_fusion_keeps_the_meaning(checkpoint, tmp_path, family):
    graph = round_to_nearest(graph_of(checkpoint(family)), 32, Spill(tmp_path), CPU, quietly)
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
