"""The graphs against Huawei's schema and prototypes, and what is refused before any is written.

The stand-in for pyACL makes the same check of every graph that another test loads.
"""

import json
import re
import zipfile

import pytest
import torch

import lmkiln
from lmkiln.artifacts.plans import PlanKey
from lmkiln.artifacts.programs.ascend import TYPE_CODES
from lmkiln.artifacts.writer import ArtifactWriter
from lmkiln.compiler.backends.base import LoweringJob
from lmkiln.errors import UsageError
from lmkiln.passes.quantise.awq import Awq
from lmkiln.passes.quantise.rounding import outline
from lmkiln.passes.quantise.smoothquant import SmoothQuant
from lmkiln.pipeline import lowering
from lmkiln.source import SourceModel
from tests.support.ascend.artifacts import graphs_in
from tests.support.ascend.prototypes import GraphError
from tests.support.ascend.wheels import TORCH_NPU
from tests.support.graphs import quietly

QWQ_32B = {
    "model_type": "qwen2",
    "hidden_size": 5120,
    "intermediate_size": 27648,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "num_hidden_layers": 2,
    "vocab_size": 152064,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}


def lower_from_shapes(folder, scheme=None, tp=1, **changes):
    """Returns the plan's entry. Its files are in the folder."""
    (folder / "config.json").write_text(json.dumps(QWQ_32B | changes))
    graph = SourceModel.open(str(folder)).graph(random_weights=True, device=torch.device("cpu"))
    graph, key = outline(graph, scheme) if scheme else graph, PlanKey("ascend", "Ascend910B4", tp, "bfloat16", 16)
    lowering.check_plans(graph, [key])
    return lowering.build_plan(graph, LoweringJob(key, 4096, folder, quietly), ArtifactWriter(folder), {})


def first(graph, kind):
    return next(op for op in graph.op if op.type == kind)


def swap_ports(graph):
    op = first(graph, "FusedInferAttentionScore")
    op.input_desc[5].name, op.input_desc[6].name = op.input_desc[6].name, op.input_desc[5].name
    op.attr["_input_name_key"].list.s[:] = [descriptor.name.encode() for descriptor in op.input_desc]


def retype_lengths(graph):
    attention = first(graph, "FusedInferAttentionScore")
    [source] = [op for op in graph.op if f"{op.name}:0" == attention.input[6]]
    for descriptor in (source.output_desc[0], attention.input_desc[6]):
        descriptor.dtype = attention.input_desc[14].dtype


def leave_out_gain(graph):
    norm = first(graph, "RmsNorm")
    norm.input[1] = ""
    norm.input_desc[1].attr["_is_unfed_optional"].i = 1


FAULTS = {
    "no such operator": lambda graph: setattr(first(graph, "SwiGlu"), "type", "SwiGLU"),
    "no attribute eps": lambda graph: setattr(first(graph, "RmsNorm").attr["eps"], "f", 1e-6),
    "epsilon has the wrong type": lambda graph: setattr(first(graph, "RmsNorm").attr["epsilon"], "i", 1),
    "num_heads.* must be set": lambda graph: first(graph, "FusedInferAttentionScore").attr.pop("num_heads"),
    "stands where actual_seq_lengths should": swap_ports,
    "actual_seq_lengths_kv cannot be DT_INT32": retype_lengths,
    "gamma is missing": leave_out_gain,
    "nothing makes": lambda graph: graph.op.remove(first(graph, "SwiGlu")),
    "not numbered from 0": lambda graph: setattr(first(graph, "RefData").attr["index"], "i", 0),
}


@pytest.mark.network
@pytest.mark.parametrize("complaint", FAULTS)
def test_a_graph_passes_until_it_is_made_wrong(huawei, graphs_only, complaint):
    for path in graphs_in(graphs_only):
        model = huawei.parse(path.read_bytes())
        huawei.check(model)
        FAULTS[complaint](model.graph[0])
        with pytest.raises(GraphError, match=complaint):
            huawei.check(model)


@pytest.mark.network
def test_types_are_numbered_as_in_huaweis_header(wheel_cache):
    with zipfile.ZipFile(TORCH_NPU.fetch(wheel_cache)) as archive:
        header = archive.read("torch_npu/include/third_party/acl/inc/acl/acl_base_rt.h").decode()
    spelt = {"float32": "float", "bfloat16": "bf16"}
    for name, code in TYPE_CODES.items():
        assert re.search(rf"\bACL_{spelt.get(name, name).upper()} = {code},", header), name


@pytest.mark.network
@pytest.mark.parametrize(
    ("scheme", "products"),
    [
        (Awq.in_groups(128), {"WeightQuantBatchMatmulV2": 8, "MatMulV2": 1}),
        (Awq.in_groups(128, head=True), {"WeightQuantBatchMatmulV2": 10}),  # a rank's 76,032 logits take two
        (SmoothQuant(), {"DynamicQuant": 8, "QuantBatchMatmulV3": 8, "MatMulV2": 1}),
    ],
    ids=["awq", "awq-head", "w8a8"],
)
def test_qwq_32b_lowers_for_two_ranks(huawei, tmp_path, scheme, products):
    ops = lower_from_shapes(tmp_path, scheme, tp=2).ops
    assert {name: count for name, count in ops.items() if re.search("Mat[mM]ul|Quant", name)} == products
    assert (ops["HcclAllReduce"], ops["HcclAllGather"]) == (5, 1)

    biases, heads = set(), set()
    for path in graphs_in(tmp_path):
        huawei.check(model := huawei.parse(path.read_bytes()))
        for op in model.graph[0].op:
            biases |= {size for port in op.input_desc if port.name == "bias" for size in port.shape.dim}
            if op.type == "FusedInferAttentionScore":
                heads.add((op.attr["num_heads"].i, op.attr["num_key_value_heads"].i))
    assert (heads, biases) == ({(20, 4)}, {2560 + 2 * 512})  # a rank's bias is as wide as its q, k and v


def test_more_layers_make_no_more_graphs_for_a_rank(tmp_path_factory):
    counts = []
    for layers in (2, 6):
        lower_from_shapes(folder := tmp_path_factory.mktemp("plan"), tp=2, num_hidden_layers=layers)
        counts.append(len(graphs_in(folder)))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("scheme", "changes", "reason"),
    [
        (None, {"head_dim": 72}, "a multiple of 16, not 72"),
        (None, {"head_dim": 528}, "up to 512, not 528"),
        (None, {"num_attention_heads": 320}, "up to 256 heads"),
        (None, {"num_attention_heads": 80, "num_key_value_heads": 1}, "up to 64 query heads"),
        (None, {"num_attention_heads": 128, "num_key_value_heads": 128, "head_dim": 512}, "not 65536"),
        (Awq.in_groups(128), {"intermediate_size": 65536}, "down: .* up to 65535 inputs"),
        (SmoothQuant(), {"intermediate_size": 65536}, "down: .* up to 65535 inputs"),
    ],
)
def test_what_the_operators_cannot_take_is_refused(tmp_path, scheme, changes, reason):
    with pytest.raises(UsageError, match=reason):
        lower_from_shapes(tmp_path, scheme, **changes)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"arch": "Ascend310P3"}, "lacks CANN's 4-bit matmul"),
        ({"arch": "Ascend910A"}, "no --arch Ascend910A"),
        ({"kv_bits": 8}, "no --kv-bits 8"),
        ({"kv_bits": 4}, "no --kv-bits 4"),
        ({"dtype": "float32"}, "no --dtype float32"),
    ],
)
def test_what_the_target_lacks_is_refused_by_name(checkpoint, tmp_path, options, reason):
    with pytest.raises(UsageError, match=reason):
        lmkiln.compile(checkpoint(), tmp_path, target="ascend", **options)
