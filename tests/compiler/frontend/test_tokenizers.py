"""Tokenizers as checkpoints ship them, against sentencepiece and transformers."""

import functools
import io
import json
from importlib import resources

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import lmkiln
from lmkiln.source import SourceModel
from tests.support import models

LINES = resources.files("lmkiln.calibration_data").joinpath("calibration.jsonl").read_bytes().splitlines()
TEXTS = [document["text"] for document in map(json.loads, LINES) if "text" in document]
LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "split_digits": True,
    "allow_whitespace_only_pieces": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}
KINDS = {
    "llama": LLAMA,
    "internlm2": LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": ["[UNUSED_0]", "[UNUSED_1]", "▁▁", "\n"]},
    "whole pieces behind a prefix": LLAMA | {"user_defined_symbols": ["[UNUSED_0]", "()"]},
    "unigram": {"model_type": "unigram"},
}
PHRASES = st.lists(st.sampled_from([*" \n\tae1窑é🔥", "    ", "the", " of", "ing", "()", "[UNUSED_0]"])).map("".join)


@functools.cache
def train(kind):
    sentencepiece, proto = pytest.importorskip("sentencepiece"), io.BytesIO()
    options = {"vocab_size": 1200, "max_sentence_length": 1 << 16, "num_threads": 1, "minloglevel": 2} | KINDS[kind]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=filter(str.isascii, TEXTS), model_writer=proto, **options
    )
    return sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())


def ship_sentencepiece(model, kind, **settings):
    (model / "tokenizer.json").unlink()
    (model / "tokenizer.model").write_bytes(train(kind).serialized_model_proto())
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    return train(kind)


def tokenizer_of(model):
    return SourceModel.open(str(model)).tokenizer


@pytest.mark.parametrize("kind", KINDS)
def test_sentencepiece_models_keep_their_ids_and_text(model, kind):
    original = ship_sentencepiece(model, kind)
    tokenizer = tokenizer_of(model)

    @settings(max_examples=200)
    @given(PHRASES | st.sampled_from(TEXTS))
    def check(text):
        ids = original.encode(text)
        start, *actual = tokenizer.encode(text)
        assert start == original.bos_id()
        if kind == "unigram":  # which of two equally likely splits wins is a matter of rounding
            assert sum(original.get_score(actual)) == pytest.approx(sum(original.get_score(ids)), rel=1e-6)
            assert original.decode(actual) == original.decode(ids)
        else:
            assert actual == ids
        if original.unk_id() not in ids:
            assert tokenizer.decode(ids) == original.decode(ids)

    check()


def test_added_tokens_replace_pieces_or_follow_them(model):
    added = {"4": {"content": "<|im_end|>", "special": True}, "1201": {"content": "<think>", "special": False}}
    original = ship_sentencepiece(model, "internlm2", added_tokens_decoder=added, eos_token="<|im_end|>")
    (model / "added_tokens.json").write_text(json.dumps({"<img>": 1200}))
    tokenizer, word = tokenizer_of(model), original.encode("the door")
    ids = tokenizer.encode("<img>the door<think><|im_end|></s>")
    assert ids == [1, 1200, *word, 1201, 4, 2]
    assert tokenizer.decode(ids) == "the door<think>"
    assert 4 in tokenizer.config.end_ids


@pytest.mark.parametrize(("legacy", "after_marker"), [(True, "▁the"), (False, "t")])
def test_the_space_after_a_special_token(model, legacy, after_marker):
    original = ship_sentencepiece(model, "llama", legacy=legacy, add_bos_token=False, add_eos_token=True)
    first, marker, second, *_, last = tokenizer_of(model).encode("the<s>the")
    assert (original.id_to_piece(first), marker, last) == ("▁the", 1, 2)
    assert original.id_to_piece(second).startswith(after_marker)


def test_a_conversion_that_differs_from_sentencepiece_is_refused(model, monkeypatch):
    monkeypatch.setitem(KINDS, "suffix", LLAMA | {"treat_whitespace_as_suffix": True})
    ship_sentencepiece(model, "suffix")
    with pytest.raises(lmkiln.CheckError, match="does not convert faithfully"):
        tokenizer_of(model)


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("tokenizer.model", b"IQ== 0\nIg== 1\n", "not a SentencePiece model"),
        ("tokenizer.model", b"", "not a SentencePiece model"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("added_tokens.json", b'{"<img>": 5000}', "adds the token <img> as id 5000, but its place is 1200"),
        ("added_tokens.json", b'{"<img>": "next"}', "added tokens .* cannot be read"),
    ],
)
def test_older_tokenizer_files_that_cannot_serve(model, file, content, expected):
    ship_sentencepiece(model, "llama")
    (model / file).write_bytes(content)
    with pytest.raises(lmkiln.UsageError, match=expected):
        tokenizer_of(model)


def test_qwen_with_only_a_vocabulary_and_merges(model):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXTS, vocab_size=600, show_progress=False)
    trained.save_model(str(model))
    (model / "tokenizer.json").unlink()
    added = {"600": {"content": "<|endoftext|>", "special": True}}
    declared = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    (model / "tokenizer_config.json").write_text(json.dumps(declared))
    oracle, tokenizer = transformers.Qwen2Tokenizer.from_pretrained(model), tokenizer_of(model)
    for text in [*TEXTS, "It'S 2024,  cafe\u0301<|endoftext|> 窑\r\n"]:
        assert tokenizer.encode(text) == oracle.encode(text)
    assert tokenizer.decode(tokenizer.encode(TEXTS[0])) == TEXTS[0]


def test_a_qwen2_model_keeps_a_tokenizer_of_another_kind(tmp_path):
    """CodeQwen's case. A tokenizer rebuilt as Qwen2's drops its spaces, line breaks and Chinese."""
    model = models.make_model(tmp_path / "model", "qwen2", vocab_size=1200)
    original = ship_sentencepiece(model, "llama", tokenizer_class="PreTrainedTokenizerFast", add_bos_token=False)
    (model / "tokenizer.json").write_bytes(SourceModel.open(str(model)).tokenizer_json)
    (model / "tokenizer.model").unlink()
    text = "def f(x):\n    return '窑'"
    with lmkiln.load(lmkiln.compile(model, tmp_path / "out", target="onnx", kv_bits=16)) as engine:
        [done] = engine.generate([text], max_tokens=1)
    assert done.prompt_token_ids == original.encode(text)
