"""Both layouts, through the reference evaluator, against transformers."""

import json
import shutil

import pytest
import torch

from lmkiln import UsageError
from lmkiln.compiler.frontend.models.vision.internvl import IMAGE_TOKENS
from lmkiln.compiler.ir.evaluator import evaluate_features, evaluate_logits
from lmkiln.compiler.ir.feeds import MultimodalSample, tile_feed
from lmkiln.compiler.ir.graph import nodes_of
from lmkiln.compiler.ir.ops.linear import Linear
from lmkiln.runtime.multimodal.images import ImageReader
from lmkiln.runtime.multimodal.prompts import ImagePrompter
from lmkiln.runtime.multimodal.tiling import cut_tiles
from lmkiln.source import SourceModel
from tests.compiler.frontend.test_tokenizers import ship_sentencepiece
from tests.support import checkpoints
from tests.support.models import edit_json, edit_weights, read_weights, worst_row_error, write_weights
from tests.support.vision import models
from tests.support.vision.models import PLACEHOLDER, TOKENS_PER_TILE, picture

CPU = torch.device("cpu")
IMAGE = picture(70, 50)


def features_of(folder, image=IMAGE):
    source = SourceModel.open(str(folder))
    config = source.vision.config
    feed = tile_feed(cut_tiles(image, config.tiling).tiles, config)
    return evaluate_features(source.tower(False, CPU), feed, CPU)


def with_module_names(folder):
    def renamed(name):
        name = name.replace("language_model.model.", "language_model.").replace("language_model.lm_head", "lm_head")
        return name if name.startswith("lm_head") else f"model.{name}"

    write_weights(folder, {renamed(name): tensor for name, tensor in read_weights(folder).items()})
    return folder


CHECKPOINTS = {
    "native, a final norm": lambda path: models.make_native(path, "llama", {"use_mean_pooling": False}),
    "native, large tower": lambda path: models.make_native(path, "qwen3", models.LARGE_TOWER, vision_feature_layer=1),
    "native, module names": lambda path: with_module_names(models.make_native(path, "llama")),
    "makers, qwen2": lambda path: models.make_chat(path, "qwen2"),
    "makers, large tower": lambda path: models.make_chat(path, "llama", tower=models.LARGE_TOWER, layer=-2),
    "LMDeploy's AWQ": lambda path: checkpoints.as_pickled_shards(models.make_chat(path, scheme="awq")),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_features_and_logits_are_those_of_transformers(tmp_path, name):
    folder = CHECKPOINTS[name](tmp_path / "model")
    oracle, features = models.transformers_model(folder), features_of(folder)
    assert worst_row_error(features, models.transformers_features(oracle, [IMAGE])) < 1e-5

    ids = [1, 2, *[PLACEHOLDER] * 7 * TOKENS_PER_TILE, 3]
    decoder = SourceModel.open(str(folder)).graph(False, CPU)
    _, logits = evaluate_logits(decoder, [[4, 5, 6], MultimodalSample(ids, [(2, features)], "")], CPU)
    assert worst_row_error(logits, models.transformers_logits(oracle, ids, [IMAGE])) < 1e-4


@pytest.fixture
def chat(vision_checkpoint, tmp_path):
    return shutil.copytree(vision_checkpoint("chat"), tmp_path / "chat")


@pytest.fixture
def native(vision_checkpoint, tmp_path):
    return shutil.copytree(vision_checkpoint("native"), tmp_path / "native")


@pytest.mark.parametrize("version", ["v1", None])
def test_the_first_pixel_shuffle_leaves_the_grid_transposed(chat, version):
    by_rows = features_of(chat).unflatten(0, (-1, 3, 3))
    edit_json(chat / "config.json", ps_version=version)
    assert worst_row_error(features_of(chat), by_rows.transpose(1, 2).flatten(0, 2)) < 1e-6


def test_positions_are_stretched_to_a_forced_tile_size(chat):
    edit_json(chat / "config.json", force_image_size=40)
    pixels = models.image_processor(40)([IMAGE], return_tensors="pt")["pixel_values"]
    expected = models.transformers_model(chat).get_image_features(pixels).pooler_output.flatten(0, 1).detach()
    assert worst_row_error(features_of(chat), expected) < 1e-5


def test_the_processor_file_decides_the_tiles_and_their_colours(native):
    processor = json.loads((native / "preprocessor_config.json").read_text())
    changes = {"max_patches": 2, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.5}
    (native / "processor_config.json").write_text(json.dumps({"image_processor": processor | changes}))
    pixels = models.image_processor()([picture(90, 50)], return_tensors="pt", **changes)["pixel_values"]
    expected = models.transformers_model(native).get_image_features(pixels).pooler_output.flatten(0, 1).detach()
    assert worst_row_error(features_of(native, picture(90, 50)), expected) < 1e-5


def prompt_of(folder, *turns):
    tokenizer = SourceModel.open(str(folder)).tokenizer
    ids = tokenizer.encode_chat([{"role": role, "content": content} for role, content in turns])
    return tokenizer.decode(ids, skip_special_tokens=False)


def test_the_makers_prompt_has_their_system_text_and_no_newline_between_turns(chat):
    rest = "<|im_start|>user\nA<|im_end|><|im_start|>assistant\nB<|im_end|><|im_start|>user\nC<|im_end|>"
    turns = [("user", "A"), ("assistant", "B"), ("user", "C")]
    assert prompt_of(chat, *turns) == f"<|im_start|>system\nLook.<|im_end|>{rest}<|im_start|>assistant\n"
    assert prompt_of(chat, ("system", "S"), *turns).startswith(f"<|im_start|>system\nS<|im_end|>{rest}")
    assert SourceModel.open(str(chat)).text.end_ids == (257, 262)
    assert "<|im_start|>environment\nA<|im_end|>" in prompt_of(chat, ("environment", "A"))


def test_the_makers_ship_only_a_sentencepiece_model(chat):
    specials = dict(zip(["3", "4", "1200", "1201", "1202"], ["<|im_start|>", "<|im_end|>", *IMAGE_TOKENS], strict=True))
    added = {id_: {"content": text, "special": True} for id_, text in specials.items()}
    pieces = ship_sentencepiece(chat, "internlm2", added_tokens_decoder=added, bos_token="<s>").encode
    source = SourceModel.open(str(chat))
    prompter = ImagePrompter(source.vision.config, source.tokenizer, ImageReader(source.vision.config.tiling))
    ids, _ = prompter.encode([models.question("the door", IMAGE)], source.tokenizer.encode_chat, context=320)
    image = [1200, *[1201] * 7 * TOKENS_PER_TILE, 1202]
    user = [3, *pieces("user\n"), *image, *pieces("\nthe door"), 4]
    assert ids == [1, 3, *pieces("system\nLook."), 4, *user, 3, *pieces("assistant\n")]


def test_layers_left_in_float_are_found_under_the_outer_name(chat):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"0": group}, "ignore": ["language_model.output"]}
    edit_json(chat / "config.json", quantization_config=scheme)
    decoder = SourceModel.open(str(chat)).graph(True, CPU)
    assert [op.label for _, op in nodes_of(decoder, Linear)] == [*["W4A16Linear"] * 8, "Linear"]


def test_the_prompt_begins_with_the_start_token_where_the_tokenizer_adds_one(chat):
    start = {"SpecialToken": {"id": "<|start|>", "type_id": 0}}
    single = [start, {"Sequence": {"id": "A", "type_id": 0}}]
    tokens = {"<|start|>": {"id": "<|start|>", "ids": [256], "tokens": ["<|start|>"]}}
    edit_json(chat / "tokenizer_config.json", bos_token="<|start|>")
    assert prompt_of(chat, ("user", "A")).startswith("<|im_start|>")
    adding = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": tokens}
    edit_json(chat / "tokenizer.json", post_processor=adding)
    assert prompt_of(chat, ("user", "A")).startswith("<|start|><|im_start|>")


def test_the_checkpoints_own_prompt_format_is_read_but_never_run(chat):
    edit_json(chat / "config.json", system_message=None)
    assert "InternVL" in prompt_of(chat, ("user", "A"))
    (chat / "conversation.py").write_text(
        "raise SystemExit\n"
        "register(Conversation(name='internlm2-chat', system_template='[{system_message}]', stop=[f(1)],\n"
        "    system_message='书 \"{{ 1 }}\" \\\\', roles=('U:', 'A:'), sep_style=Style.MPT, sep='<|im_end|>\\n'))\n",
        encoding="utf-8",
    )
    assert prompt_of(chat, ("user", "?")) == '[书 "{{ 1 }}" \\]<|im_end|>\nU:?<|im_end|>\nA:'


@pytest.mark.parametrize(
    ("layout", "file", "changes", "message"),
    [
        ("chat", "config.json", {"use_llm_lora": 16}, "use_llm_lora"),
        ("chat", "config.json", {"pad2square": True}, "pad2square"),
        ("chat", "config.json", {"select_layer": -4}, "select_layer"),
        ("chat", "config.json", {"downsample_ratio": 0.4}, "downsample_ratio"),
        ("chat", "config.json", {"force_image_size": 28}, "cells of 8 do not divide"),
        ("chat", "config.json", {"llm_config": None}, "lacks llm_config"),
        ("chat", "config.json", {"llm_config": {"model_type": "gpt2"}}, "gpt2.* is not supported"),
        ("chat", "config.json", {"vision_config": {"hidden_act": "relu"}}, "hidden_act"),
        ("chat", "tokenizer.json", {"added_tokens": []}, "lacks <img>"),
        ("native", "config.json", {"vision_feature_layer": [-1, -2]}, "vision_feature_layer"),
        ("native", "config.json", {"vision_config": {"image_size": [24, 48]}}, "image_size"),
        ("native", "preprocessor_config.json", {"resample": 0}, "preprocessor_config.json sets resample"),
        ("native", "preprocessor_config.json", {"image_std": [1, 0, 1]}, "image_std"),
        ("native", "preprocessor_config.json", {"size": {"shortest_edge": 24}}, "a square"),
    ],
)
def test_what_would_change_the_maths_is_refused(request, layout, file, changes, message):
    folder = request.getfixturevalue(layout)
    edit_json(folder / file, **changes)
    with pytest.raises(UsageError, match=message):
        SourceModel.open(str(folder))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("mlp1.0.bias"), "lacks the weight mlp1.0.bias"),
        (lambda tensors: tensors.update({"vision_model.extra": torch.ones(1)}), "holds the weight vision_model.extra"),
    ],
)
def test_a_missing_or_stray_weight_of_the_tower_is_refused(chat, edit, message):
    edit_weights(chat, edit)
    with pytest.raises(UsageError, match=message):
        SourceModel.open(str(chat)).graph(False, CPU)
