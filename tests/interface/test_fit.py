"""`inspect --memory`, held to artifacts that were really compiled and loaded."""

import json
import os
import subprocess
import sys

import pytest
import torch

import lmkiln
from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.reader import Artifact
from lmkiln.errors import MissingExtraError
from lmkiln.plugins.cuda import nvrtc
from lmkiln.plugins.cuda.codegen import KernelSet
from lmkiln.reports.fit import parse_memory
from lmkiln.reports.footprint import footprints
from lmkiln.runtime.sessions.base import Session
from tests.support import checkpoints, models

DEEP = {"num_hidden_layers": 4, "max_position_embeddings": 4096}
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


@pytest.fixture
def fits(lmkiln_cli):
    def ask(model, memory, *flags):
        status, out, log = lmkiln_cli("inspect", model, "--memory", memory, "--json", *flags)
        assert status == 0, log
        return json.loads(out)["fits"]

    return ask


def config_file(folder, **values):
    (path := folder / "some-model.json").write_text(json.dumps(values))
    return path


def save_config(folder, family, **sizes):
    settings = models.SETTINGS[family] | sizes
    if kinds := settings.get("layer_types"):
        settings["layer_types"] = kinds * max(settings["num_hidden_layers"] // len(kinds), 2)
        settings["num_hidden_layers"] = len(settings["layer_types"])
    models.text_config(settings.pop("model_type", family), **settings).save_pretrained(folder)


def flags_for(settings):
    return [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)]


@pytest.mark.parametrize(
    ("family", "plan", "limits"),
    [
        ("qwen2", {"quant": "awq", "kv_bits": 8}, {"cache_max_entry_count": 0.5}),
        ("qwen2_moe", {"quant": "smoothquant", "kv_bits": 16}, {"gpu_memory_utilization": 0.7}),
        ("qwen3_5_text", {"quant": "none", "kv_bits": 16}, {}),
        ("gemma4_small", {"quant": "none", "kv_bits": 16}, {}),
    ],
    ids=["dense", "mixture", "hybrid", "shared caches"],
)
def test_it_tells_what_a_load_on_the_cpu_then_takes(fits, tmp_path, monkeypatch, family, plan, limits):
    save_config(tmp_path / "model", family, **DEEP)
    memory = 64 << 20
    [fit] = fits(tmp_path / "model" / "config.json", "64MB", "--target", "onnx", "--tp", 1, *flags_for(plan | limits))

    artifact = lmkiln.compile(tmp_path / "model", tmp_path / "out", random_weights=True, target="onnx", **plan)
    monkeypatch.setattr(Session, "total_bytes", lambda session: memory)
    monkeypatch.setattr(Session, "free_bytes", lambda session: memory - sum(session.weight_bytes.values()))
    with lmkiln.load(artifact, **limits) as engine:
        executor = engine._model.executor
    weights, tokens = sum(executor.session.weight_bytes.values()), executor.page_count * executor.plan.page_size
    pools = sum(pool.nbytes for pool in (executor.pools | executor.states).values())
    assert 0 < tokens < executor.max_sequences * executor.context  # so it is the memory that bounds the cache
    assert (fit["weight_bytes"], fit["cache_tokens"]) == (weights, tokens)
    assert (fit["context"], fit["sequences"]) == (executor.context, executor.max_sequences)
    assert fit["used_bytes"] == weights + pools + executor.step_bytes(executor.context)


@pytest.mark.parametrize(("family", "scheme"), [("gemma3_text", None), ("qwen3_moe", "awq")])
def test_it_tells_what_each_rank_of_a_cuda_plan_repacks(fits, tmp_path, monkeypatch, family, scheme):
    if scheme:
        model = checkpoints.make_quantised(tmp_path / "model", scheme, family, **DEEP)
    else:
        model = models.make_model(tmp_path / "model", family, **DEEP)
    plan = {"kv_bits": 4} if scheme else {"quant": "fp8", "kv_bits": 16}
    [fit] = fits(model, "24GB", "--tp", 3, *flags_for(plan))

    monkeypatch.setattr(KernelSet, "build", lambda *arguments: {})
    artifact = Artifact(lmkiln.compile(model, tmp_path / "out", target="cuda", arch="sm_86", tp=3, **plan))
    [entry] = artifact.manifest.plans
    ranks = [PlanFiles(artifact, entry, rank) for rank in range(3)]
    loaded = (files.weights(list(files.plan.weights.values()), torch.device("cpu")) for files in ranks)
    most = max(sum(weight.nbytes for weight in weights) for weights in loaded)
    assert fit["weight_bytes"] == pytest.approx(most, abs=16)  # a rank's first expert is 4 bytes in each layer
    assert fit["kv_bytes_per_token"] == max(rank.kv_bytes_per_token for rank in footprints(artifact, entry))


def test_the_first_rank_holds_the_vision_tower_too(fits, vision_checkpoint, vision_artifact):
    artifact = Artifact(vision_artifact)
    found = fits(vision_checkpoint("chat"), "1GB", "--target", "onnx", "--quant", "none", "--tp", 1, "--tp", 2)
    expected = [footprints(artifact, entry)[0].weight_bytes for entry in artifact.manifest.plans]
    assert [fit["weight_bytes"] for fit in found] == expected


def test_a_70b_is_sized_with_no_weight_made_and_no_compiler(lmkiln_cli, tmp_path, monkeypatch):
    def missing():
        raise MissingExtraError("NVRTC", "cuda")

    monkeypatch.setattr(nvrtc, "_library", missing)
    monkeypatch.setattr("lmkiln.compiler.frontend.checkpoint.loader._generator", lambda *_: pytest.fail("it drew one"))
    flags = ["--memory", "24GB", "--quant", "awq", "--tp", 1, "--tp", 4, "--tp", 100]
    status, out, log = lmkiln_cli("inspect", config_file(tmp_path, **LLAMA_70B), *flags)
    one, four, hundred = (line.split() for line in out.splitlines()[-3:])
    assert (status, "70,553.7M parameters" in out, "kernels' limits" in log) == (0, True, True)
    assert (one[-3:], "too few for --tp 100" in " ".join(hundred)) == (["does", "not", "fit"], True)
    # By hand: 68.45 billion weights at 4 bits, with 4 bytes for each 128, and two 16-bit tables of 1.05 billion.
    assert float(four[2]) == pytest.approx((68.45e9 * (0.5 + 4 / 128) + 4 * 1.05e9) / 4 / 2**30, rel=0.01)
    cache = int(four[4].replace(",", "")) * 80 * 2 * 2 * 128 * 2 / 2**30
    free = 24 - 1 - float(four[2])  # less the CUDA context; a step takes up to 1.5 GiB more
    assert 0.8 * (free - 1.5) < cache < 0.8 * free


@pytest.mark.parametrize(
    ("changes", "flags", "expected"),
    [
        ({"model_type": "falcon"}, "--memory 24GB", "'falcon' is not supported. Supported: "),
        ({"hidden_size": "wide"}, "--memory 24GB", "hidden_size"),
        ({"head_dim": 72}, "--memory 24GB --quant none", "head size that is a multiple of 16"),
        ({"quantization_config": {"quant_method": "awq"}}, "--memory 24GB --quant fp8", "already quantised"),
        ({}, "--memory 24", "a size with its unit"),
        ({}, "--memory 24GB --quant int3", "no --quant 'int3'"),
        ({}, "--memory 24GB --target ascend", "an estimate for --target cuda and onnx"),
        ({}, "--quant awq", "without --memory"),
        ({}, "", "as in --memory 24GB"),
    ],
)
def test_what_it_cannot_size_is_explained(lmkiln_cli, tmp_path, changes, flags, expected):
    config = config_file(tmp_path, **LLAMA_70B | {"num_hidden_layers": 1} | changes)
    status, out, log = lmkiln_cli("inspect", config, *flags.split())
    assert (status, out, expected in log) == (2, "", True), log


def test_sizes_are_read_as_cards_and_nvidia_smi_give_them():
    assert list(map(parse_memory, ["24GB", "22.5 GiB", "23040MiB", "1t"])) == [
        24 << 30,
        23040 << 20,
        23040 << 20,
        1 << 40,
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_next"], ids=["dense", "mixture", "hybrid"])
def test_a_load_on_the_gpu_takes_within_three_percent_of_the_estimate(lmkiln_cli, tmp_path, family):
    """It reads the card's free memory, so it needs the card to itself."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the card to itself: run it without -n")
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "moe_intermediate_size": 1024, "vocab_size": 32000}
    sizes |= {"num_hidden_layers": 24, "num_attention_heads": 16, "head_dim": 128, "max_position_embeddings": 32768}
    save_config(model := tmp_path / "model", family, **sizes)
    artifact = lmkiln.compile(model, tmp_path / "out", random_weights=True, target="cuda", kv_bits=16)
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    flags = ["--memory", f"{free >> 20}MiB", "--quant", "none", "--tp", 1, "--cache-max-entry-count", 0.1, "--json"]
    [fit] = json.loads(lmkiln_cli("inspect", model, *flags)[1])["fits"]
    load = f"""if True:
        import lmkiln, torch
        executor = lmkiln.load({str(artifact)!r}, cache_max_entry_count=0.1)._model.executor
        print(executor.cache_tokens, torch.cuda.mem_get_info()[0])
    """
    tokens, left = map(
        int, subprocess.run([sys.executable, "-c", load], stdout=subprocess.PIPE, check=True).stdout.split()
    )
    print(f"{fit['cache_tokens'] / tokens:.4f} of the tokens, and {fit['used_bytes'] / (free - left):.4f} of the bytes")
    assert (fit["cache_tokens"], fit["used_bytes"]) == pytest.approx((tokens, free - left), rel=0.03)
