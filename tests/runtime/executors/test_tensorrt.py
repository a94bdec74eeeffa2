"""Engines executed: by TensorRT where it will, and with their plugins walked where it will not."""

import contextlib

import pytest
import torch

import lmkiln
from lmkiln.compiler.backends.tensorrt import backend as backend
from lmkiln.plugins.cuda import architectures, driver
from lmkiln.plugins.tensorrt import builder
from lmkiln.plugins.tensorrt import library as libraries
from tests.support import checkpoints, models
from tests.support.devices import EMULATED_HOPPER, GPU
from tests.support.parity import check_parity
from tests.support.tensorrt import walker


@pytest.mark.parametrize(
    ("card", "family", "quant", "dtype"),
    [
        GPU.param("llama", "awq", "float16"),
        GPU.param("qwen2", "none", "float16"),
        GPU.param("qwen2", "fp8", "float16"),
        GPU.param("qwen3", "awq", "bfloat16"),
        *(GPU.param(family, "awq", "float16") for family in models.VARIANTS),
        EMULATED_HOPPER.param("llama", "awq", "float16"),
        EMULATED_HOPPER.param("gemma3_text", "none", "float16"),
    ],
)
def test_the_plugin_graph_walked_node_by_node(rtx, checkpoint, tmp_path, monkeypatch, card, family, quant, dtype):
    """The real executor drives the walk, so on a GPU its decode steps are captured as CUDA graphs."""
    architecture, _ = card.enter(monkeypatch)
    walker.install(monkeypatch, rtx)
    check_parity(checkpoint(family), tmp_path, quant, dtype, target="tensorrt", arch=architecture.name)


@pytest.mark.parametrize("card", [GPU.param(), EMULATED_HOPPER.param()])
def test_int8_plugins_with_a_quantised_cache_give_what_the_cuda_plan_does(rtx, tmp_path, monkeypatch, card):
    architecture, _ = card.enter(monkeypatch)
    walker.install(monkeypatch, rtx)
    model = checkpoints.make_quantised(tmp_path / "model", "w8a8", num_hidden_layers=1, intermediate_size=128)
    output = lmkiln.compile(model, tmp_path / "out", target=["tensorrt", "cuda"], arch=architecture.name, kv_bits=8)
    with lmkiln.load(output, target="tensorrt") as plugins, lmkiln.load(output, target="cuda") as kernels:
        walked, launched = (engine.logits(models.some_tokens(70), prefill=60) for engine in (plugins, kernels))
    assert models.worst_row_error(walked, torch.from_numpy(launched)) < 0.04  # the norms round in other places


def test_an_error_in_a_callback_reaches_the_caller(rtx, checkpoint, tmp_path, monkeypatch):
    EMULATED_HOPPER.enter(monkeypatch)
    walker.install(monkeypatch, rtx)
    lmkiln.compile(checkpoint(), tmp_path, target="tensorrt", arch="sm_90", kv_bits=16)

    def refuse(*arguments):
        raise RuntimeError("the launch was refused")

    monkeypatch.setattr(driver.Kernel, "launch", refuse)
    with pytest.raises(lmkiln.CheckError, match="plugin failed: the launch was refused"):
        lmkiln.load(tmp_path)


def library_for_this_card(plugins):
    arch = architectures.local_gpu().arch
    try:
        return libraries.library_that_builds(arch, arch, plugins)
    except lmkiln.UsageError as refusal:
        pytest.skip(str(refusal))


@pytest.mark.gpu
def test_the_plugin_engine_end_to_end(checkpoint, tmp_path):
    library_for_this_card(plugins=True)
    check_parity(checkpoint(), tmp_path, "awq", "float16", target="tensorrt")


class RtxWithItsDefaultTargets(libraries.TensorRTRTX):
    """Release 1.6 runs its default, portable engines on Hopper. That is outside NVIDIA's support matrix, so it is
    evidence for our lowering and executor here, and is not offered to users."""

    def building(self, config, arch):
        return contextlib.nullcontext()


def use_a_library_that_runs_here(monkeypatch):
    """For engines without plugins. Skips the test if there is none."""
    rtx = libraries.load_library("tensorrt-rtx")
    if rtx and rtx.release == (1, 6) and architectures.local_gpu().arch == "sm_90":
        library = RtxWithItsDefaultTargets(rtx.trt)
        library.logger, library.errors = rtx.logger, rtx.errors

        def build_here(library, job, folder, progress):
            return builder.build_in_this_process(library, job, folder)

        monkeypatch.setattr(libraries, "library_that_builds", lambda *arguments: library)
        monkeypatch.setattr(backend, "build_engine", build_here)
    else:
        library_for_this_card(plugins=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "quant", "lowering"),
    [
        ("llama", "awq", backend.PluginFreeLowering),
        ("qwen3", "awq", backend.PluginFreeLowering),
        ("qwen2", "none", backend.PluginFreeLowering),
        ("qwen2", "fp8", backend.PluginFreeLowering),
        *((family, "none", backend.PluginFreeLowering) for family in models.VARIANTS),
        ("llama", "awq", backend.TuringLowering),
    ],
)
def test_the_plugin_free_engine_end_to_end(checkpoint, tmp_path, monkeypatch, family, quant, lowering):
    monkeypatch.setattr(backend, "PluginFreeLowering", lowering)
    use_a_library_that_runs_here(monkeypatch)
    check_parity(checkpoint(family), tmp_path, quant, "float16", target="tensorrt", no_plugins=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("lowering", "kv_bits"), [(backend.PluginFreeLowering, 4), (backend.TuringLowering, 8)])
def test_the_plugin_free_engine_with_int8_linears_and_a_quantised_cache(tmp_path, monkeypatch, lowering, kv_bits):
    monkeypatch.setattr(backend, "PluginFreeLowering", lowering)
    use_a_library_that_runs_here(monkeypatch)
    model, tokens = checkpoints.make_quantised(tmp_path / "model", "w8a8"), models.some_tokens(70)
    output = lmkiln.compile(model, tmp_path / "out", target=["tensorrt", "onnx"], kv_bits=kv_bits, no_plugins=True)
    with lmkiln.load(output, target="tensorrt") as engine, lmkiln.load(output, target="onnx") as other:
        actual, expected = (torch.from_numpy(each.logits(tokens, prefill=60)) for each in (engine, other))
    assert models.worst_row_error(actual, expected) < {8: 0.04, 4: 0.2}[kv_bits]
