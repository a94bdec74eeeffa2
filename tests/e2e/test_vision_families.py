"""Idefics3 and Qwen's vision models against transformers: pixels, token ids, features, prefill and decode."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

import lmkiln
from lmkiln.artifacts.images import ImageTiling
from lmkiln.artifacts.reader import Artifact
from lmkiln.compiler.ir.evaluator import evaluate_features, evaluate_logits
from lmkiln.compiler.ir.feeds import tile_feed
from lmkiln.options import CompileOptions
from lmkiln.pipeline.quantise import calibration_samples
from lmkiln.runtime.engine import Engine
from lmkiln.runtime.loader import load_model
from lmkiln.runtime.multimodal.images import ImageReader
from lmkiln.runtime.multimodal.prompts import ImagePrompter
from lmkiln.runtime.multimodal.tiling import cut_tiles, native_size
from lmkiln.source import SourceModel
from lmkiln.verify.checks import run_checks
from lmkiln.verify.source_check import compare_with_transformers
from tests.conftest import QUICK_AWQ
from tests.runtime.executors.test_tensorrt import use_a_library_that_runs_here
from tests.support import models as text_models
from tests.support.devices import EMULATED_HOPPER, GPU, OLDER
from tests.support.server import running
from tests.support.tensorrt import walker
from tests.support.vision import families, models
from tests.support.vision.models import part, picture, question
from tests.support.vision.parity import IMAGES, check_artifact, check_parity

CPU = torch.device("cpu")
KINDS = ["idefics3", *families.QWEN]


@pytest.fixture(scope="session")
def source_of(tmp_path_factory):
    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind) / "model"
        return families.make_idefics(folder) if kind == "idefics3" else families.make_qwen(folder, kind)

    return make


@pytest.fixture(scope="session")
def artifact_of(source_of, tmp_path_factory):
    options = {"target": "onnx", "tp": [1, 2], "kv_bits": 16, "session_len": 320}
    return functools.cache(lambda kind: lmkiln.compile(source_of(kind), tmp_path_factory.mktemp("out"), **options))


@pytest.mark.usefixtures("kept_ranks")
@pytest.mark.parametrize("kind", KINDS)
def test_onnx_on_one_rank_and_two(source_of, artifact_of, kind):
    for tp in (1, 2):
        check_artifact(source_of(kind), artifact_of(kind), "float32", tp)


@pytest.mark.parametrize("kind", KINDS)
def test_a_compile_compares_the_tower_and_the_decoder(source_of, monkeypatch, kind):
    monkeypatch.delenv("LMKILN_VERIFY")
    source = SourceModel.open(str(source_of(kind)))
    compared = compare_with_transformers(source, source.graph(False, CPU), source.tower(False, CPU), range(9), CPU)
    assert [each.part for each in compared if each.ran] == ["decoder", "tower"], compared


@pytest.mark.parametrize(
    ("card", "kind", "dtype"),
    [
        *(GPU.param(kind, dtype) for kind in KINDS for dtype in ("float16", "bfloat16") if "moe" not in kind),
        GPU.param("qwen3_vl_moe", "float16"),
        *(card.param("qwen3_vl", "float16") for card in OLDER),
        EMULATED_HOPPER.param("qwen3_vl", "float16"),
    ],
)
def test_cuda(source_of, tmp_path, monkeypatch, card, kind, dtype):
    architecture, _ = card.enter(monkeypatch)
    check_parity(source_of(kind), tmp_path, dtype, target="cuda", arch=architecture.name)


@pytest.mark.gpu
def test_a_near_tie_that_recurrent_layers_magnify_does_not_fail_the_probes(source_of, tmp_path):
    """In this model, one that is a hundredth of the logits' deviation falls the other way in float16."""
    with lmkiln.load(lmkiln.compile(source_of("qwen3_5_moe"), tmp_path, dtype="float16", kv_bits=16)) as engine:
        assert len(engine.chat([question("A?", *IMAGES)], max_tokens=3, ignore_eos=True).token_ids) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_cuda_on_two_ranks(source_of, tmp_path, kind):
    check_parity(source_of(kind), tmp_path, "float16", target="cuda", tp=2)


@pytest.mark.parametrize(
    ("card", "kind"),
    [*map(GPU.param, KINDS[:3]), EMULATED_HOPPER.param("qwen3_vl"), EMULATED_HOPPER.param("qwen2_5_vl")],
)
def test_tensorrt_walked_node_by_node(rtx, source_of, tmp_path, monkeypatch, card, kind):
    architecture, _ = card.enter(monkeypatch)
    walker.install(monkeypatch, rtx)
    check_parity(source_of(kind), tmp_path, "float16", target="tensorrt", arch=architecture.name)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS[:3])
def test_tensorrt_without_plugins(source_of, tmp_path, monkeypatch, kind):
    use_a_library_that_runs_here(monkeypatch)
    check_parity(source_of(kind), tmp_path, "float16", target="tensorrt", no_plugins=True)


@pytest.mark.usefixtures("rtx_with_plugins", "kept_builder", "quick_cubins")
def test_tensorrt_builds_a_tower_with_windows(source_of, tmp_path):
    artifact = Artifact(lmkiln.compile(source_of("qwen2_5_vl"), tmp_path, target="tensorrt", arch="sm_86", kv_bits=16))
    assert b"window_members" in artifact.read(artifact.manifest.plans[0].key.tower_path("model.engine"))


def test_ascend_refuses_native_resolution_by_name(source_of, tmp_path):
    with pytest.raises(lmkiln.UsageError, match=r"native resolution.*--text-only"):
        lmkiln.compile(source_of("qwen3_vl"), tmp_path, target="ascend")


def test_native_sizes_are_qwens():
    tiling, random = ImageTiling(28, 1, 1, False, "native", 3, 3136, 1_003_520), np.random.default_rng(0)
    for width, height in [(14, 42), (70, 70), (2800, 14), *random.integers(20, 4000, (2000, 2)).tolist()]:
        assert native_size(width, height, tiling)[::-1] == smart_resize(height, width, 28, 3136, 1_003_520)
    with pytest.raises(lmkiln.UsageError, match="200 times"):
        native_size(2, 401, tiling)


@pytest.mark.parametrize("shape", [(70, 50), (20, 20), (25, 48), (400, 3), (49, 100), (97, 48)])
def test_idefics_tiles_and_token_ids_are_its_processors(source_of, shape):
    source, image = SourceModel.open(str(folder := source_of("idefics3"))), picture(*shape)
    theirs = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(folder),
        transformers.PreTrainedTokenizerFast.from_pretrained(folder),
        image_seq_len=9,
    )(text="<|start|>user\n<image>A?<|end|><|start|>assistant\n", images=[image], return_tensors="pt")
    prompter = ImagePrompter(source.vision.config, source.tokenizer, ImageReader(source.vision.config.tiling))
    ids, placed = prompter.encode([question("A?", image)], source.tokenizer.encode_chat, 320)
    assert ids == theirs.input_ids[0].tolist()
    pixels = torch.from_numpy(np.stack([tile.pixels for each in placed for tile in each.tiles]))
    assert torch.equal(pixels, (theirs.pixel_values[0].permute(0, 2, 3, 1) * 127.5 + 127.5).round().byte())


def test_a_tile_that_its_patches_do_not_fill(tmp_path):
    """As in SmolVLM-2B, whose 27 patches along a side also take some of their neighbours' positions."""
    source = SourceModel.open(str(folder := families.make_idefics(tmp_path, size=110, merge=3)))
    config = source.vision.config
    features = evaluate_features(
        source.tower(False, CPU), tile_feed(cut_tiles(IMAGES[0], config.tiling).tiles, config), CPU
    )
    expected = models.transformers_features(models.transformers_model(folder), IMAGES[:1])
    assert text_models.worst_row_error(features, expected) < 1e-4


def test_the_makers_own_layouts_give_the_same_model(source_of, tmp_path):
    """Qwen2.5-VL's config is flat, and Qwen3-VL's experts are transposed."""
    flat, transposed = (shutil.copytree(source_of(kind), tmp_path / kind) for kind in ("qwen2_5_vl", "qwen3_vl_moe"))
    config = json.loads((flat / "config.json").read_text())
    config = config.pop("text_config") | config
    rope = config.pop("rope_parameters")
    config |= {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    (flat / "config.json").write_text(json.dumps(config))
    text_models.edit_weights(
        transposed, lambda all: all.update({name: x.mT.contiguous() for name, x in all.items() if ".experts." in name})
    )
    for folder in (flat, transposed):
        ours, theirs = (SourceModel.open(str(each)) for each in (folder, source_of(folder.name)))
        assert ours.vision.rotary_axes == theirs.vision.rotary_axes
        logits = (next(evaluate_logits(each.graph(False, CPU), [range(9)], CPU)) for each in (ours, theirs))
        torch.testing.assert_close(*logits)


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
def test_reuse_changes_no_answer_and_two_images_never_share_a_prefix(artifact_of, kind):
    """The last two images have the same bytes in other shapes."""
    wide = picture(64, 40, seed=5)
    images = [picture(64, 40), wide, Image.frombytes("RGB", (40, 64), wide.tobytes())]
    chats = [[question("What is in it? " * 3, image)] for image in images]

    def answers(engine):
        return [engine.chat(chat, max_tokens=3, logprobs=0, ignore_eos=True, temperature=0) for chat in chats]

    with Engine(load_model(artifact_of(kind)), False) as engine:
        expected = answers(engine)
    with lmkiln.load(artifact_of(kind)) as engine:
        first, again = answers(engine), answers(engine)
    assert [(one.cached_tokens, two.cached_tokens > 40) for one, two in zip(first, again, strict=True)] == [
        (0, True)
    ] * 3
    for done, plain in zip(first + again, expected * 2, strict=True):
        assert [x.logprob for x in done.logprobs] == pytest.approx([x.logprob for x in plain.logprobs], abs=1e-4)


def test_limits_on_pixels_bound_an_images_tokens(artifact_of):
    def tokens(engine, **settings):
        done = engine.chat([{"role": "user", "content": [part(picture(160, 80), **settings)]}], max_tokens=1)
        return done.prompt_token_ids.count(families.PLACEHOLDER)

    with lmkiln.load(artifact_of("qwen3_vl"), max_pixels=200 * 64) as engine:
        assert [tokens(engine), tokens(engine, max_pixels=8 * 64), tokens(engine, max_pixels=10**9)] == [200, 8, 200]
        with pytest.raises(lmkiln.UsageError, match="no video"):
            engine.chat([{"role": "user", "content": [{"type": "video_url", "video_url": {"url": "data:,"}}]}])
    for options, cause in [({"max_tiles": 2}, "Use --max-pixels"), ({"max_pixels": 10**9}, "from 64 to 262144")]:
        with pytest.raises(lmkiln.UsageError, match=cause):
            lmkiln.load(artifact_of("qwen3_vl"), **options)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_calibration_sample_gives_transformers_logits(source_of, tmp_path, kind):
    (calib := tmp_path / "calib.jsonl").write_text(json.dumps({"messages": [question("A?", *IMAGES[:2])]}))
    source = SourceModel.open(str(source_of(kind)))
    [sample] = calibration_samples(source, CompileOptions(quant="awq", calib=calib), CPU)
    [logits] = evaluate_logits(source.graph(False, CPU), [sample], CPU)
    expected = models.transformers_logits(models.transformers_model(source_of(kind)), sample, IMAGES[:2])
    assert text_models.worst_row_error(logits, expected) < 1e-4


def test_awq_on_images_passes_verify_against_its_source_and_another_tower_fails(source_of, tmp_path):
    (calib := tmp_path / "calib.jsonl").write_text(json.dumps({"messages": [question("A?", *IMAGES)]}))
    source = shutil.copytree(source_of("qwen3_vl"), tmp_path / "model")
    artifact = lmkiln.compile(
        source, tmp_path / "out", quant="awq", calib=calib, target="onnx", kv_bits=16, session_len=160
    )

    def statuses():
        return {check.name: check.status for check in run_checks(artifact, {}, str(source), None, {})}

    assert statuses().items() >= {"layers": "passed", "tower": "passed"}.items()
    text_models.edit_weights(source, lambda all: all["model.visual.deepstack_merger_list.1.linear_fc2.weight"].neg_())
    assert statuses()["tower"] == "failed"


def test_qwen3_5_as_it_is_published_is_served_with_its_tower_and_its_mtp_layer(source_of, tmp_path):
    source, random = shutil.copytree(source_of("qwen3_5"), tmp_path / "model"), torch.Generator().manual_seed(0)
    stored, norms = text_models.read_weights(source), ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    mtp = {
        f"mtp.layers.0.{name.partition('.layers.1.')[2]}": x.clone()
        for name, x in stored.items()
        if ".layers.1." in name
    }
    mtp |= {f"mtp.{name}.weight": torch.zeros(128) for name in norms}
    text_models.write_weights(source, stored | mtp | {"mtp.fc.weight": torch.randn(128, 256, generator=random) / 16})
    artifact = lmkiln.compile(source, tmp_path / "out", target="onnx", dtype="float32", kv_bits=16, **QUICK_AWQ)

    messages = [{"role": "user", "content": [part(IMAGES[0], max_pixels=12 * 64), part(IMAGES[2])]}]
    with lmkiln.load(artifact, speculate="off") as engine:
        expected = engine.chat(messages, max_tokens=12, temperature=0)
    with running.serving(artifact, "--model-name", "m", "--speculate", "mtp", module="lmkiln") as server:
        reply = server.client.chat.completions.create(model="m", messages=messages, max_tokens=12, temperature=0)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (
            expected.text,
            len(expected.prompt_token_ids),
        )
        assert server.metric("drafted_tokens_total") > 0
        video = [{"role": "user", "content": [{"type": "video_url", "video_url": {"url": "data:,"}}]}]
        with pytest.raises(running.openai.BadRequestError, match="no video"):
            server.client.chat.completions.create(model="m", messages=video)
