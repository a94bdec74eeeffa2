"""Engines executed: by TensorRT where it will, and with their plugins walked where it will not."""

import contextlib
import math

import pytest
import torch

import lmkiln
from lmkiln.artifacts.plans import Profile
from lmkiln.calibration_data import corpus
from lmkiln.compiler.backends.tensorrt import backend as backend
from lmkiln.plugins.cuda import architectures, driver
from lmkiln.plugins.tensorrt import builder
from lmkiln.plugins.tensorrt import library as libraries
from tests.runtime.executors.test_standard import from_transformers, mixed_step
from tests.support import checkpoints, models
from tests.support.devices import EMULATED_AMPERE, EMULATED_HOPPER, GPU
from tests.support.parity import TOLERANCE, check_parity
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


def test_the_pool_is_no_declared_alias_and_an_engine_that_copies_it_is_refused(rtx, checkpoint, tmp_path, monkeypatch):
    """TensorRT "may insert copies" for an alias that is declared, says NvInferRuntime.h."""
    EMULATED_HOPPER.enter(monkeypatch)
    library = walker.install(monkeypatch, rtx)
    lmkiln.compile(checkpoint(), tmp_path, target="tensorrt", arch="sm_90", kv_bits=16)
    plugins = walker.Engine(library, next(tmp_path.rglob("model.engine")).read_bytes()).plugins.values()
    assert {isinstance(plugin, rtx.trt.IPluginV3OneBuildV2) for plugin in plugins} == {False}

    def with_a_copy(context):
        return 4096 + 2 * math.prod(context.shapes["layers.1.cache"])

    monkeypatch.setattr(walker.Context, "update_device_memory_size_for_shapes", with_a_copy)
    with pytest.raises(lmkiln.CheckError, match="copies its KV cache at every step"):
        lmkiln.load(tmp_path)


@pytest.fixture
def without_plugins(rtx, checkpoint, tmp_path, monkeypatch):
    """without_plugins(profiles) loads such an engine, and lists each (profile, whether captured) that then runs."""
    EMULATED_AMPERE.enter(monkeypatch)
    walker.install(monkeypatch, rtx)
    used, execute = [], walker.Context.execute_async_v3

    def recording(context, stream):
        used.append((context.profile, context.for_capture))
        return execute(context, stream)

    def load(profiles):
        monkeypatch.setattr(backend, "profiles_for", lambda *model: profiles)
        lmkiln.compile(checkpoint(), tmp_path, target="tensorrt", arch="sm_86", dtype="float16", no_plugins=True)
        return lmkiln.load(tmp_path), used

    monkeypatch.setattr(walker.Context, "execute_async_v3", recording)
    return load


def test_every_run_keeps_within_a_profile(without_plugins, checkpoint):
    """These profiles stand to the tiny model's context as a real model's do to its own."""
    profiles = (Profile(4, 4, 256), Profile(16, 1, 512), Profile(64, 64, 32), Profile(128, 1, 128), Profile(512, 1, 32))
    engine, used = without_plugins(profiles)
    with engine:
        assert {profile for profile, _ in used} == set(range(5)), "the probes must reach every profile"
        logits, texts = mixed_step(engine._model.executor)
        used.clear()
        engine.generate([models.some_tokens(length) for length in (40, 50, 60)], max_tokens=4, ignore_eos=True)
    assert models.worst_row_error(logits, from_transformers(checkpoint(), texts)) < TOLERANCE["float16"]
    assert used[-3:] == [(0, False)] * 3


def test_an_engine_of_the_first_release_runs_in_its_one_profile(without_plugins, checkpoint):
    engine, used = without_plugins(())
    with engine:
        logits, texts = mixed_step(engine._model.executor)
    assert models.worst_row_error(logits, from_transformers(checkpoint(), texts)) < TOLERANCE["float16"]
    assert set(used) == {(0, False)}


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

    def building(self, config, arch, plugins):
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
@pytest.mark.parametrize(
    ("family", "hidden", "intermediate", "quant", "dtype"),
    [
        ("llama", 576, 1536, "awq", "float16"),  # in groups of 64
        ("qwen2", 896, 4864, "awq", "bfloat16"),
        ("gemma3_text", 640, 2048, "awq", "float16"),
        ("llama", 576, 1536, "smoothquant", "float16"),
    ],
)
def test_the_plugin_free_engine_at_real_widths(tmp_path, monkeypatch, family, hidden, intermediate, quant, dtype):
    """With no bias in the MLP, as in real models. One there keeps TensorRT from a fusion that it gets wrong."""
    use_a_library_that_runs_here(monkeypatch)
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "head_dim": 64}
    source = models.make_model(tmp_path / "model", family, mlp_bias=False, **sizes)
    check_parity(source, tmp_path / "out", quant, dtype, target="tensorrt", no_plugins=True)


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


@pytest.mark.gpu
@pytest.mark.network
@pytest.mark.real_model
def test_smollm2_in_awq_answers_without_plugins_at_its_full_context(tmp_path_factory, monkeypatch):
    """It leaves the artifact in `smollm2` under `--basetemp`, for `lmkiln bench`."""
    use_a_library_that_runs_here(monkeypatch)
    output, context, decoded = tmp_path_factory.mktemp("smollm2", numbered=False), 8192, 16
    options = {"target": ["tensorrt", "onnx"], "no_plugins": True, "dtype": "float16", "kv_bits": 16}
    lmkiln.compile("HuggingFaceTB/SmolLM2-135M-Instruct", output, quant="awq", **options)
    scored = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "echo": True}
    with lmkiln.load(output, target="tensorrt") as engine:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        assert "Paris" in engine.chat(question, max_tokens=12, temperature=0).text
        [text] = corpus.calibration_samples(engine._model.tokenizer, None, 1, context - decoded - 1)
        [done] = engine.generate([text], max_tokens=decoded, **scored)
    with lmkiln.load(output, target="onnx") as other:
        [expected] = other.generate([text + done.token_ids], max_tokens=1, **scored)

    scores = zip(done.prompt_logprobs + done.logprobs, expected.prompt_logprobs, strict=True)
    errors = torch.tensor([abs(ours.logprob - theirs.logprob) for ours, theirs in scores])
    assert len(errors) == context - 2
    assert errors[-512:-decoded].mean() < 0.05, "prefill"
    assert errors[-decoded:].mean() < 0.05, "decode"
