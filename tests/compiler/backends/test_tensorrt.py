"""Real TensorRT-RTX builds, with no GPU."""

import dataclasses
import json
import re
import subprocess
import sys

import onnx
import pytest
import torch

import lmkiln
from benchmarks.models import Model
from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.reader import Artifact
from lmkiln.compiler.backends.tensorrt import backend as backend
from lmkiln.compiler.backends.tensorrt.profiles import PROFILE_BYTES
from lmkiln.plugins.cuda import architectures
from lmkiln.plugins.tensorrt import builder, library
from lmkiln.plugins.tensorrt.spec import PluginSpec
from lmkiln.runtime.registry import require_runnable
from tests.conftest import QUICK_AWQ
from tests.support import checkpoints, models

CARDS = ["sm_75", "sm_86", "sm_120"]
builds_quickly = pytest.mark.usefixtures("kept_builder", "quick_cubins")


def build(model, output, arch="sm_86", kv_bits=16, **options):
    return lmkiln.compile(model, output, target="tensorrt", arch=arch, kv_bits=kv_bits, **options)


@pytest.mark.parametrize("no_plugins", [False, True], ids=["plugins", "no-plugins"])
@pytest.mark.parametrize("family", models.FAMILIES | models.VARIANTS)
@builds_quickly
def test_both_forms_for_every_family(rtx_with_plugins, kept_builder, tmp_path, family, no_plugins):
    model = models.make_model(tmp_path / "model", family, num_hidden_layers=1, intermediate_size=128)
    cards = CARDS if family == "qwen3" else ["sm_86"]  # Qwen3 has the most ops
    artifact = Artifact(build(model, tmp_path / "out", arch=cards, no_plugins=no_plugins, **QUICK_AWQ))
    assert [plan.key.arch for plan in artifact.manifest.plans] == cards
    assert max(kept_builder) < 2**32 / 10, "it copies the pool, which may have 2**32 bytes"
    for plan in artifact.manifest.plans:
        ours = {name: count for name, count in plan.ops.items() if "W4A16" in name or "Attention" in name}
        gated = "W4A16GeGLU" if family == "gemma3_text" else "W4A16SwiGLU"
        assert ours == ({} if no_plugins else {"W4A16Linear": 3, gated: 1, "RotaryPagedAttention": 1})
        assert plan.ops.get("DequantizeLinear", 0) == 4 * (no_plugins and plan.key.arch != "sm_75")
        # Each plugin wrote its field into the engine, and the other form holds nothing of ours.
        assert artifact.read(plan.key.path("model.engine")).count(b'"input_types"') >= sum(ours.values())
        assert (b'"input_types"' in artifact.read(plan.key.path("model.engine"))) != no_plugins


@pytest.mark.parametrize(
    ("no_plugins", "arch"),
    [(False, "sm_86"), (True, "sm_86"), (True, "sm_75")],
    ids=["plugins", "no-plugins", "turing"],
)
@builds_quickly
def test_int8_linears_with_a_quantised_cache(rtx_with_plugins, tmp_path, no_plugins, arch):
    model = checkpoints.make_quantised(tmp_path / "model", "w8a8", num_hidden_layers=1, intermediate_size=128)
    plans = Artifact(build(model, tmp_path / "out", arch, [8, 4], no_plugins=no_plugins)).manifest.plans
    assert [plan.key.kv_bits for plan in plans] == [8, 4]
    for plan in plans:
        assert (plan.ops.get("W8A8Linear"), plan.ops.get("W8A8SwiGLU")) == ((None, None) if no_plugins else (3, 1))


@builds_quickly
def test_fp8_activations_only_where_the_card_has_the_tensor_cores(rtx_with_plugins, tmp_path, caplog):
    model = models.make_model(tmp_path / "model", "llama", num_hidden_layers=1, intermediate_size=128)
    older, newer = Artifact(build(model, tmp_path / "out", ["sm_86", "sm_89"], quant="fp8")).manifest.plans
    assert (older.ops["FP8W8A16Linear"], newer.ops["FP8W8A8Linear"]) == (3, 3)
    assert older.probe_tolerance.median < newer.probe_tolerance.median / 10
    build(model, tmp_path / "plain", no_plugins=True, quant="fp8")
    assert "has no operator for fp8_channel, so it holds those weights in float16" in caplog.text


@builds_quickly
def test_an_engine_for_each_rank_holds_the_collectives(rtx_with_plugins, tmp_path):
    model = models.make_model(tmp_path / "model", "qwen3", num_hidden_layers=1)
    artifact = Artifact(build(model, tmp_path / "out", tp=2, dtype="bfloat16"))
    [plan] = artifact.manifest.plans
    assert (plan.ops["AllReduce"], plan.ops["AllGather"]) == (3, 1)
    for rank in (0, 1):
        assert b'"widths": [144, 157]' in artifact.read(plan.key.path("model.engine", rank))
    with pytest.raises(lmkiln.UsageError, match="no collectives, so --no-plugins takes only --tp 1"):
        build(model, tmp_path / "out", tp=2, no_plugins=True)


@pytest.mark.parametrize(
    ("shapes", "context"),
    [(Model("qwen3", 2, 1024, 3072, 16, 8, 512), 40_960), (Model("llama", 1, 576, 1536, 9, 3, 512, 64), 8192)],
    ids=["Qwen3-0.6B", "SmolLM2-135M"],
)
def test_a_real_models_whole_context_builds_without_plugins_in_little_memory(kept_builder, tmp_path, shapes, context):
    """One profile for all runs would take tens of GB. With two layers, gathering both histories early fails too."""
    (tmp_path / "config.json").write_text(json.dumps(shapes.config() | {"max_position_embeddings": context}))
    artifact = Artifact(build(tmp_path, tmp_path / "out", no_plugins=True, random_weights=True))
    profiles = PlanFiles(artifact, artifact.manifest.plans[0]).plan.profiles
    assert len(kept_builder) == len(profiles)
    assert max(kept_builder) <= PROFILE_BYTES
    for sequences, queries, history in [(64, 1, 1024), (1, 512, 8192), (1, 1, context), (1, 16, context)]:
        assert any(profile.most_sequences(queries, history) >= sequences for profile in profiles)


@pytest.mark.parametrize(("visible", "expected"), [(None, "1"), ("3, GPU-8f6a", "GPU-8f6a")])
def test_a_build_gets_the_current_card_with_torchs_memory_freed(rtx, tmp_path, monkeypatch, visible, expected):
    events, start = [], subprocess.Popen

    def child(command, env, **options):
        events.append(env["CUDA_VISIBLE_DEVICES"])
        return start(["false"], **options)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("freed"))
    monkeypatch.setattr(subprocess, "Popen", child)
    with pytest.raises(lmkiln.CheckError, match="exit status 1"):
        builder.build_engine(rtx, builder.BuildJob(rtx.package, "sm_86", ()), tmp_path, print)
    assert events == ["freed", expected]


def altering_the_network(monkeypatch, alter):
    def build_altered(library, job, folder, progress):
        network = onnx.load(folder / builder.ONNX_NAME)
        alter(network)
        onnx.save(network, folder / builder.ONNX_NAME)
        return builder.build_engine(library, job, folder, progress)

    monkeypatch.setattr(backend, "build_engine", build_altered)


def first_plugin(network):
    return next(node for node in network.graph.node if node.domain)


@pytest.mark.usefixtures("quick_cubins")
def test_a_node_that_did_not_become_a_plugin_fails_the_build(rtx_with_plugins, checkpoint, tmp_path, monkeypatch):
    def make_standard(network):
        node = first_plugin(network)
        first_half = onnx.helper.make_node(
            "Split", node.input[:1], [node.output[0], "rest"], node.name, axis=1, num_outputs=2
        )
        network.graph.node.append(onnx.helper.make_node("Identity", node.input[1:2], node.output[1:]))
        node.CopyFrom(first_half)

    model = models.make_model(tmp_path / "model", "llama", num_hidden_layers=1)
    altering_the_network(monkeypatch, make_standard)
    with pytest.raises(lmkiln.CheckError, match=r"did not make a plugin of layers\.0\.attention"):
        build(model, tmp_path / "out")


@pytest.mark.usefixtures("quick_cubins")
def test_a_plugins_own_error_reaches_the_caller(rtx_with_plugins, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(
        PluginSpec, "encode", lambda spec: json.dumps(dataclasses.asdict(spec) | {"version": 9}).encode()
    )
    with pytest.raises(lmkiln.CheckError, match="plugins have version 9; this lmkiln reads 1"):
        build(checkpoint(), tmp_path)


def test_the_builders_own_words_reach_the_caller(rtx, checkpoint, tmp_path, monkeypatch):
    altering_the_network(monkeypatch, lambda network: setattr(network.graph.node[0], "op_type", "NoSuchOp"))
    with pytest.raises(lmkiln.CheckError, match=r"could not read the network: .*NoSuchOp"):
        build(checkpoint(), tmp_path, no_plugins=True)


def test_a_crash_in_the_library_is_a_message(rtx, checkpoint, tmp_path, monkeypatch):
    crash = [sys.executable, "-c", "import os, sys; print('last words', file=sys.stderr, flush=True); os.abort()"]
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda command, **options: start(crash, cwd=tmp_path, **options))
    with pytest.raises(
        lmkiln.CheckError, match=r"crashed \(SIGABRT\) while building the engine for sm_86\. last words"
    ):
        build(checkpoint(), tmp_path / "out", no_plugins=True)


@pytest.mark.parametrize("arch", ["sm_70", "sm_90"])
def test_an_architecture_that_the_library_lacks_is_refused(rtx, checkpoint, tmp_path, arch):
    with pytest.raises(
        lmkiln.UsageError, match={"sm_70": "dropped sm_70", "sm_90": "`tensorrt` extra.*--target cuda"}[arch]
    ):
        lmkiln.compile(checkpoint(), tmp_path, target="tensorrt", arch=arch)


@pytest.mark.usefixtures("kept_builder")
def test_the_wrong_card_driver_or_version_at_load(rtx, checkpoint, tmp_path, monkeypatch, caplog):
    lmkiln.compile(checkpoint(), tmp_path, target=["tensorrt", "onnx"], arch="sm_86", kv_bits=16, no_plugins=True)
    monkeypatch.setattr(architectures, "local_gpu", lambda: architectures.Gpu("L4", 89, 99 * 1024))
    with pytest.raises(lmkiln.UsageError, match=r"built for sm_86, and this GPU is L4 \(sm_89\)"):
        lmkiln.load(tmp_path, target="tensorrt")
    monkeypatch.setattr(architectures, "local_gpu", lambda: architectures.Gpu("A10", 86, 99 * 1024))
    with monkeypatch.context() as patch:
        patch.setattr(architectures, "driver_version", lambda: (12, 4))
        lmkiln.load(tmp_path).close()
        assert re.search(f"Using onnx.*driver is for CUDA 12.4.*install tensorrt-rtx-cu12=={rtx.version}", caplog.text)
        with pytest.raises(lmkiln.UsageError, match="tensorrt-rtx-cu12"):  # before `run MODEL` compiles
            require_runnable("tensorrt")
        patch.setattr(library, "_is_installed", lambda name: "cu12" in name)
        assert rtx.driver_refusal() is None
    caplog.clear()
    monkeypatch.setattr(rtx, "version", "9.9")
    lmkiln.load(tmp_path).close()
    assert "Using onnx" in caplog.text
    assert "this machine has tensorrt-rtx 9.9" in caplog.text


def test_llama_3_8b_builds_from_its_shapes_alone(rtx_with_plugins):
    output = subprocess.run(
        [sys.executable, "-m", "benchmarks.tensorrt_build"], capture_output=True, text=True, check=True
    )
    figures = json.loads(output.stdout)
    assert [figures["ops"][name] for name in ("W4A16Linear", "W4A16SwiGLU", "RotaryPagedAttention")] == [96, 32, 32]
    assert figures["peak_gb"] < 2
