import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

import lmkiln
from lmkiln.artifacts.text import TextConfig
from lmkiln.runtime.text.stream import TextStream
from lmkiln.runtime.text.tokenizer import Tokenizer
from lmkiln.source import SourceModel
from tests import models


def sentencepiece_style():
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


TOKENIZERS = [Tokenizer(t.to_str().encode(), TextConfig()) for t in (models.byte_tokenizer(), sentencepiece_style())]
texts = st.text("ab \n窑🔥", min_size=1, max_size=24)


def streamed(tokenizer, follows, ids, stops=()):
    stream, seen = TextStream(tokenizer, follows, stops), []
    for index, token in enumerate(ids):
        if not stream.stopped:
            stream.push([token], last=index == len(ids) - 1)
            seen.append(stream.text)
    assert all(stream.text.startswith(earlier) for earlier in seen)
    return stream


@given(st.sampled_from(TOKENIZERS), texts, texts)
def test_a_streamed_continuation_completes_its_prompt(tokenizer, prompt, continuation):
    head, whole = tokenizer.encode("b" + prompt + "b"), tokenizer.encode("b" + prompt + "b" + continuation)
    assert streamed(tokenizer, head, whole[len(head) :]).text == continuation


@given(texts, st.text("ab\n窑", min_size=1, max_size=3))
def test_text_is_cut_before_a_stop_and_none_of_the_stop_leaks(text, stop):
    stream = streamed(TOKENIZERS[0], [], TOKENIZERS[0].encode(text), [stop])
    assert (stream.text, stream.stopped) == (text.partition(stop)[0], stop in text)


def test_chat_ids_match_transformers(model):
    template = """{{ eos_token }}{% for message in messages %}
        {% if message.role == 'system' %}{% continue %}{% endif %}
        {% generation %}{{ message | tojson }}{% endgeneration %}
    {% endfor %}{% if add_generation_prompt %}<|start|>{% endif %}
"""
    (model / "chat_template.jinja").write_text(template)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "<窑> & 'kiln'"}]
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert SourceModel.open(str(model)).tokenizer.encode_chat(messages) == expected


def test_a_template_cannot_leave_its_sandbox(model):
    (model / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(lmkiln.UsageError, match="refused the conversation"):
        SourceModel.open(str(model)).tokenizer.encode_chat([{"role": "user", "content": "Hi"}])


def test_every_files_end_ids_count(model):
    models.edit_json(model / "generation_config.json", eos_token_id=[5, 6])
    models.edit_json(model / "config.json", eos_token_id=7)
    assert SourceModel.open(str(model)).text.end_ids == (5, 6, 7, 257)


def test_truncation_saved_in_a_tokenizer_is_ignored():
    tokenizer = models.byte_tokenizer()
    tokenizer.enable_truncation(4)
    assert len(Tokenizer(tokenizer.to_str().encode(), TextConfig()).encode("a long prompt")) == 13
