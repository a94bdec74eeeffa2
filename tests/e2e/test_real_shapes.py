"""Models of real sizes, from their shapes alone."""

import json
import types

import pytest
import torch

from lmkiln.artifacts import serde
from lmkiln.artifacts.plans import Plan, PlanKey
from lmkiln.artifacts.writer import ArtifactWriter
from lmkiln.compiler.backends.base import LoweringJob
from lmkiln.compiler.ir.graph import check, weight_of
from lmkiln.pipeline import lowering
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.limits import Limits
from lmkiln.source import SourceModel
from tests.support.graphs import quietly

SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
AWQ = {"quant_method": "awq", "group_size": 128}
GPTQ = {"quant_method": "gptq", "group_size": 64, "desc_act": True}


def plan_of(folder, scratch, key):
    graph = SourceModel.open(str(folder)).graph(True, torch.device("cpu"))
    check(graph, "the frontend")
    for weight in graph.initializers.values():
        weight_of(weight).load = lambda: pytest.fail("a plan reads no weights")
    lowering.check_plans(graph, [key])
    writer = ArtifactWriter(scratch)
    return lowering.build_plan(graph, LoweringJob(key, 2048, scratch, quietly), writer, {}), writer.files


@pytest.mark.parametrize(
    ("family", "sizes", "scheme", "ops"),
    [
        pytest.param(
            "qwen2",
            (8192, 29568, 64, 8, 152064),
            AWQ,
            {"W4A16Linear": 9, "W4A16SwiGLU": 3, "Linear": 1},
            id="Qwen2-72B",
        ),
        pytest.param("llama", (6656, 17920, 52, None, 32000), GPTQ, {"W4A16Linear": 9, "Permute": 9}, id="Llama-30B"),
        pytest.param("phi3", (5120, 17920, 40, 10, 100352), AWQ, {"W4A16SwiGLU": 3}, id="Phi-4"),
        pytest.param("phi3", (3072, 8192, 32, 32, 32064), None, {"Linear": 13}, id="Phi-3-mini"),
        pytest.param("glm4", (6144, 23040, 48, 2, 151552), GPTQ, {"W4A16SwiGLU": 3}, id="GLM-4-32B"),
        pytest.param("gemma3_text", (3840, 15360, 16, 8, 262208), AWQ, {"W4A16GeGLU": 3}, id="Gemma-3-12B"),
        pytest.param("gemma3_text", (1152, 6912, 4, 1, 262144), None, {"Linear": 13}, id="Gemma-3-1B"),
        pytest.param("qwen3", (5120, 25600, 64, 8, 151936), None, {"Linear": 13}, id="Qwen3-32B"),
    ],
)
def test_a_cuda_plan_needs_no_weights(quick_cubins, tmp_path, family, sizes, scheme, ops):
    pytest.importorskip("cuda.bindings")
    config = {"model_type": family, "num_hidden_layers": 3, "quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps(config | dict(zip(SIZES, sizes, strict=True))))
    plan, files = plan_of(tmp_path, tmp_path / "out", PlanKey("cuda", "sm_86", 1, "float16", 16))
    assert plan.ops.items() >= (ops | {"RotaryPagedAttention": 3}).items()
    assert sum(file.size for file in files.values()) < 5e6


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MIXTURE_SIZES = (*SIZES, "head_dim", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size")


@pytest.mark.parametrize(
    ("family", "sizes", "scheme", "target", "tp", "share"),
    [
        pytest.param("qwen3_moe", (2048, 6144, 32, 4, 151936, 128, 128, 8, 768), AWQ, "cuda", 2, "split", id="30B-A3B"),
        pytest.param("mixtral", (4096, 14336, 32, 8, 32000, 128, 8, 2, None), None, "onnx", 3, "split", id="Mixtral"),
        pytest.param(
            "glm4_moe", (5120, 12288, 96, 8, 151552, 128, 160, 8, 1536), FP8, "onnx", 8, "dealt", id="GLM-4.7"
        ),
        pytest.param(
            "gpt_oss",
            (2880, 2880, 64, 8, 201088, 64, 32, 4, None),
            {"quant_method": "mxfp4"},
            "cuda",
            4,
            "dealt",
            id="gpt-oss-20b",
        ),
    ],
)
def test_a_mixtures_plan_needs_no_weights(quick_cubins, tmp_path, family, sizes, scheme, target, tp, share):
    config = {"model_type": family, "num_hidden_layers": 1, "first_k_dense_replace": 0, "quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps(config | dict(zip(MIXTURE_SIZES, sizes, strict=True))))
    key = PlanKey(target, "sm_86" if target == "cuda" else None, tp, "float16", 16)
    plan, _ = plan_of(tmp_path, tmp_path / "out", key)
    mixtures = json.loads((tmp_path / "out" / key.path("plan.json")).read_text())["mixtures"]
    assert mixtures["layers.0.experts"]["share"] == share
    assert plan.ops["AllReduce"] == 3  # the embedding's, attention's, and one for the routed and shared experts


QWEN3_5_SIZES = (*SIZES[:4], "linear_num_value_heads", "num_experts", "num_experts_per_tok", "moe_intermediate_size")


@pytest.mark.parametrize(
    ("family", "sizes", "scheme", "tp"),
    [
        *(pytest.param("qwen3_5_text", (5120, 17408, 24, 4, 48), AWQ, tp, id=f"27B-{tp}") for tp in (1, 2, 4)),
        pytest.param("qwen3_5_moe_text", (2048, None, 16, 2, 32, 16, 8, 512), FP8, 4, id="35B-A3B"),
        pytest.param("qwen3_5_moe_text", (3072, None, 32, 2, 64, 16, 8, 1024), None, 2, id="122B-A10B"),
        pytest.param("qwen3_next", (2048, 5120, 16, 2, 32, 16, 10, 512), AWQ, 4, id="Next-80B"),
    ],
)
def test_a_hybrids_plan_needs_no_weights(tmp_path, family, sizes, scheme, tp):
    """One layer of each kind, and only 16 of the experts."""
    config = dict(zip(QWEN3_5_SIZES, sizes, strict=False)) | {"model_type": family, "quantization_config": scheme}
    config |= {"num_hidden_layers": 2, "full_attention_interval": 2, "vocab_size": 248320}
    config |= {"shared_expert_intermediate_size": config.get("moe_intermediate_size")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    entry, _ = plan_of(tmp_path, tmp_path / "out", key := PlanKey("onnx", None, tp, "float16", 16))
    states = json.loads((tmp_path / "out" / key.path("plan.json")).read_text())["states"]
    assert states["layers.0.delta_state"] == {"shape": [sizes[4] // tp, 128, 128], "dtype": "float32"}
    assert (entry.ops.get("AllReduce", 0), entry.ops.get("AllGather", 0)) == ((5, 1) if tp > 1 else (0, 0))


GEMMA4_SIZES = (*SIZES[:4], "num_global_key_value_heads", "num_experts", "top_k_experts", "moe_intermediate_size")


class SizedOnly(Executor):
    """Sizes a plan's pools for that much free memory, and allocates none."""

    def __init__(self, plan, key, free_bytes, context, session_len=None):
        self.plan, self.key, self.limits, self.device = plan, key, Limits(1, session_len), torch.device("cpu")
        self.session = types.SimpleNamespace(group=None, free_bytes=lambda: free_bytes, dtype=torch.float16)
        dimensions = types.SimpleNamespace(context=context)
        self.artifact = types.SimpleNamespace(manifest=types.SimpleNamespace(dimensions=dimensions))
        self._draft = None
        self.size_pools()

    def _forward(self, batch):
        pytest.fail("it has no pools")


@pytest.mark.parametrize(
    ("sizes", "tp"),
    [
        *(pytest.param((5376, 21504, 32, 16, 4), tp, id=f"31B-{tp}") for tp in (1, 4)),
        pytest.param((2816, 2112, 16, 8, 2, 8, 8, 704), 2, id="26B-A4B"),
    ],
)
def test_gemma_4_holds_three_times_the_sequences_of_32k_that_whole_pages_would(tmp_path, sizes, tp):
    """One period of its layers, and only 8 of the experts, with the memory for 4 sequences in whole pages."""
    config = dict(zip(GEMMA4_SIZES, sizes, strict=False)) | {"model_type": "gemma4_text", "num_hidden_layers": 6}
    config |= {"attention_k_eq_v": True, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
    config |= {"enable_moe_block": "num_experts" in config, "final_logit_softcapping": 30}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan_of(tmp_path, tmp_path / "out", key := PlanKey("onnx", None, tp, "float16", 16))
    plan = serde.decode(Plan, (tmp_path / "out" / key.path("plan.json")).read_bytes(), "plan.json")
    pages = 32768 // plan.page_size
    sized = SizedOnly(plan, key, 4 * pages * plan.page_bytes(key), 32768)
    assert min(sized.page_count // pages, sized.window_count // sized.spare_windows) >= 3 * 4

    # Memory that could only just hold the model's whole context goes to that only on request.
    free_bytes = int(1.2 * 8 * pages * plan.page_bytes(key, windowed=False))
    by_default, on_request = (SizedOnly(plan, key, free_bytes, 8 * 32768, asked) for asked in (None, 8 * 32768))
    assert by_default.window_count > 0.55 * free_bytes / plan.page_bytes(key) > on_request.window_count
    assert on_request.context == 8 * 32768 > by_default.context > 3 * 32768
