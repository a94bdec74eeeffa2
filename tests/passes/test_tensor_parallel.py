"""The pass alone, with the ranks' graphs run in step by the ops' references."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lmkiln
from lmkiln.artifacts.plans import PlanKey
from lmkiln.artifacts.reader import Artifact
from lmkiln.compiler.backends.base import LoweringJob
from lmkiln.compiler.ir import graph as graphs
from lmkiln.compiler.ir.evaluator import evaluate_logits
from lmkiln.compiler.ir.ops.collective import Collective
from lmkiln.compiler.ir.sharding import share_heads
from lmkiln.passes.quantise.weight_only import weight_only
from lmkiln.passes.tensor_parallel import partition
from lmkiln.pipeline import lowering
from lmkiln.reports import summary
from lmkiln.source import SourceModel
from tests.support import checkpoints, models

CPU = torch.device("cpu")
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
SCHEMES = {
    "float": None,
    "awq": AWQ,
    "act-order": {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": True},
    "w8a8": checkpoints.SCHEMES["w8a8"][1],
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def random_graph(folder, family, hidden, intermediate, heads, kv_heads, head_dim, vocabulary, scheme, **more):
    config = {
        "model_type": family,
        "num_hidden_layers": 1,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocabulary,
        "max_position_embeddings": 4096,
        "dtype": "float16",
        **({"quantization_config": scheme} if scheme else {}),
        **more,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return SourceModel.open(str(folder)).graph(True, CPU)


def run_in_step(ranks, tokens):
    """Every rank's logits."""
    rows = torch.arange(len(tokens))
    step = {"token_ids": torch.tensor(tokens), "positions": rows, "logit_rows": rows}
    step |= {"query_starts": torch.tensor([0, len(tokens)]), "page_table": torch.tensor([[0]])}
    held = []
    for graph, *_ in ranks:
        graphs.check(graph, "partitioning")
        weights = {name: graphs.weight_of(value).load() for name, value in graph.initializers.items()}
        pools = {
            name: torch.zeros(1, 2, c.kv_heads, len(rows), c.head_dim) for name, c in graphs.caches_of(graph).items()
        }
        held.append(step | pools | {name: x.float() if x.is_floating_point() else x for name, x in weights.items()})
    for nodes in zip(*(graph for graph, *_ in ranks), strict=True):
        inputs = [[values[value.name] for value in node.inputs] for node, values in zip(nodes, held, strict=True)]
        for node, values, own in zip(nodes, held, inputs, strict=True):
            op = graphs.op_of(node)
            outputs = op.reference(*([x for [x] in inputs] if isinstance(op, Collective) else own))
            values |= zip((value.name for value in node.outputs), outputs, strict=True)
    return [values["logits"] for values in held]


def error_of(graph, ranks, tokens):
    [expected] = evaluate_logits(graph, [tokens], CPU)
    return max(models.worst_row_error(logits, expected) for logits in run_in_step(ranks, tokens))


def times_held(name, shape, ranks):
    """For each index along the weight's cut axis, the share of it that the ranks hold between them."""
    cuts = [shard.cuts.get(name) for _, shard, *_ in ranks]
    if not any(cuts):
        return torch.tensor([float(sum(name not in shard.zeroed for _, shard, *_ in ranks))])
    [axis] = {cut.axis for cut in cuts}
    counts = torch.zeros(shape[axis])
    for cut in cuts:
        for start, end in cut.spans:
            counts.index_add_(0, torch.arange(start, end) // cut.repeat, torch.full([end - start], 1 / cut.repeat))
    return counts


@settings(max_examples=40)
@given(st.data())
def test_every_shard_plan_covers_each_weight_exactly_and_computes_the_same(tmp_path_factory, data):
    name = data.draw(st.sampled_from(list(SCHEMES)))
    kv_heads, head_dim = data.draw(st.integers(1, 5)), data.draw(st.sampled_from([16, 32, 48]))
    step = {"awq": 128, "act-order": 64}.get(name, 1)  # of a linear's inputs
    heads = kv_heads * data.draw(st.sampled_from([n for n in range(1, 9) if n * kv_heads * head_dim % step == 0]))
    intermediate = step * data.draw(st.integers(-(-40 // step), 700 // step))
    vocabulary, degree = data.draw(st.integers(40, 400)), data.draw(st.integers(1, heads))
    more = {"attention_bias": True, "tie_word_embeddings": data.draw(st.booleans())}
    family = data.draw(st.sampled_from(["llama", "qwen3"]))
    more |= {"mlp_bias": True} if family == "llama" else {}
    sizes = (128, intermediate, heads, kv_heads, head_dim, vocabulary)
    graph = random_graph(tmp_path_factory.mktemp("config"), family, *sizes, SCHEMES[name], **more)
    graph = weight_only(graph)  # or each rank would round FP8 activations with scales of its own
    ranks = partition(graph, degree)

    for weight, value in graph.initializers.items():
        counts = times_held(weight, graphs.shape_of(value), ranks)
        if (
            "norm" in weight
            or weight.endswith(".order")
            or (name == "w8a8" and len(counts) == 1 and "scales" in weight)
        ):
            assert counts.tolist() == [degree], weight
        elif ".qkv." in weight:  # a KV head is repeated, whole, for the query heads that read it
            queries, keys, values = counts.view(-1, head_dim).split([heads, kv_heads, kv_heads])
            assert (queries == 1).all()
            assert torch.equal(keys, values)
            assert ((keys == keys[:, :1]) & (keys >= 1) & (keys <= heads // kv_heads)).all()
        else:
            assert (counts == 1).all(), weight
    assert error_of(graph, ranks, [0, vocabulary - 1, *range(1, vocabulary, 17)]) < (0.04 if name == "w8a8" else 1e-5)


@pytest.mark.parametrize(("scheme", "floats"), [("gptq_unshared_orders", ()), ("awq", ("k_proj", "up_proj"))])
def test_linears_that_are_not_stacked(tmp_path, scheme, floats):
    graph = SourceModel.open(str(checkpoints.make_quantised(tmp_path, scheme, floats=floats))).graph(False, CPU)
    assert any(node.op_type == "Concat" for node in graph)
    assert error_of(graph, partition(graph, 3), models.some_tokens(9)) < 1e-5


@pytest.mark.parametrize(
    ("heads", "kv_heads", "degree", "expected"),
    [
        (28, 4, 8, [(4, 1), (3, 1)] * 4),
        (9, 3, 2, [(6, 2), (3, 1)]),
        (64, 8, 3, [(24, 3), (24, 3), (16, 2)]),
        (64, 8, 16, [(4, 1)] * 16),
        (96, 3, 2, [(48, 3), (48, 3)]),
    ],
)
def test_awkward_head_counts(heads, kv_heads, degree, expected):
    assert [(len(share.queries), len(share.kv_heads)) for share in share_heads(heads, kv_heads, degree)] == expected


def test_more_ranks_than_heads_are_refused_with_the_degrees_that_work(checkpoint, tmp_path):
    with pytest.raises(lmkiln.UsageError, match=r"4 query heads, too few for --tp 5\. It takes --tp 1 to 4"):
        lmkiln.compile(checkpoint(), tmp_path, target="onnx", tp=5)


LARGE = {  # family, hidden, intermediate, heads, KV heads, head size, vocabulary, scheme
    "qwen2-72b-awq": ("qwen2", 8192, 29568, 64, 8, 128, 152064, AWQ),
    "qwq-32b": ("qwen2", 5120, 27648, 40, 8, 128, 152064, None),
    "qwen3-32b": ("qwen3", 5120, 25600, 64, 8, 128, 151936, None),
}


@pytest.mark.parametrize("degree", [2, 3, 4, 8])
@pytest.mark.parametrize("model", LARGE)
def test_large_models_divide_evenly_from_their_shapes_alone(tmp_path, model, degree):
    graph = random_graph(tmp_path, *LARGE[model])
    for value in graph.initializers.values():
        value.const_value.load = None
    key = PlanKey("onnx", None, degree, "float16", 16)
    lowering.check_plans(graph, [key, PlanKey("cuda", "sm_90", degree, "float16", 16)])
    ranks = [rank.graph for rank in partition(graph, degree)]
    for rank in ranks:
        ops = lowering.lower(rank, LoweringJob(key, 4096, tmp_path, lambda share: None)).ops
        assert (ops["AllReduce"], ops["AllGather"]) == (3, 1)
    for in_layers in (True, False):  # so it holds at any depth
        sizes = [
            sum(
                value.const_value.nbytes for name, value in rank.initializers.items() if ("layers" in name) == in_layers
            )
            for rank in ranks
        ]
        assert max(sizes) <= 1.05 * sum(sizes) / degree


def test_degrees_add_only_plans_and_equal_ranks_share_them(tmp_path):
    model = models.make_model(tmp_path / "model", "llama", vocab_size=320, intermediate_size=256)
    one, many = (
        Artifact(lmkiln.compile(model, tmp_path / name, target="onnx", kv_bits=16, tp=tp)).manifest.files
        for name, tp in (("one", 1), ("many", [1, 2, 4]))
    )
    assert one.items() <= many.items()
    plans = {f"plans/onnx-tp{tp}-float32-kv16/{file}" for tp in (2, 4) for file in ("plan.json", "model.onnx")}
    assert many.keys() - one.keys() == {"shards/tp2.json", "shards/tp4.json", *plans}


def test_inspect_gives_the_memory_that_a_rank_takes(kept_ranks, divided_artifact):
    artifact = Artifact(divided_artifact)
    one, _, three = (plan["ranks"] for plan in summary.as_json(artifact)["plans"])
    assert [rank["kv_bytes_per_token"] for rank in (*one, *three)] == [2 * 2 * heads * 32 * 4 for heads in (2, 1, 1, 1)]
    with lmkiln.load(divided_artifact, tp=3) as engine:
        assert three[0]["weight_bytes"] == sum(engine._model.executor.session.weight_bytes.values())
    assert three[0]["weight_bytes"] < 0.42 * one[0]["weight_bytes"]
    assert "rank 2: 0.4 MB of weights, and 0.5 MB of KV cache per 1,000 tokens" in summary.as_text(artifact, True)
