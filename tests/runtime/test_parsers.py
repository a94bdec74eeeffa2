"""Thinking, tool calls and template overrides."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lmkiln
from lmkiln.artifacts.text import TextConfig
from lmkiln.runtime.core.detokenizer import Detokenizer
from lmkiln.runtime.sampling.params import SamplingParams
from lmkiln.runtime.text.chat_template import ChatTemplate
from lmkiln.runtime.text.reasoning_parser import ReasoningSplitter
from lmkiln.runtime.text.template_override import TemplateOverride
from lmkiln.runtime.text.tokenizer import Tokenizer
from lmkiln.runtime.text.tool_parsers import TOOL_PARSERS, tool_parser_of
from tests.support import models

CALL = '{"name": "f", "arguments": {"x": "窑"}}'
F = ("f", '{"x": "窑"}')
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|action_start|><|plugin|>", "<|action_end|>"]
FRAGMENTS = [*TAGS, "<function=f>", "</function>", CALL, "{}", "<", "</t", "\n", " ", ";", "a"]


def sorted_out(pieces, dialect="qwen", opened=False):
    splitter, finder = ReasoningSplitter(opened), TOOL_PARSERS[dialect].finder(["f"])
    reasoning, content, calls = "", "", []
    for index, piece in enumerate(pieces, 1):
        thought, answer = splitter.push(piece, last=index == len(pieces))
        text, found = finder.push(answer, last=index == len(pieces))
        reasoning, content, calls = reasoning + thought, content + text, calls + found
    return reasoning, content, calls


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("<think>\na\n\nb\n</think>\n\nc ", False, ("a\n\nb", "c ")),
        ("a</think>b</think>", True, ("a", "b</think>")),
        ("<think>a</think>b", True, ("a", "b")),
        ("cut short", True, ("cut short", "")),
        (" no <think> here", False, ("", " no <think> here")),
        ("<thin", False, ("", "<thin")),
    ],
)
def test_thinking(text, opened, expected):
    assert sorted_out([text], opened=opened)[:2] == expected


@pytest.mark.parametrize(
    ("dialect", "text", "content", "calls"),
    [
        ("qwen", f"Well.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>\n", "Well.", [F, F]),
        ("qwen", f"<think><tool_call>{CALL}</tool_call></think>No.", "No.", []),
        (
            "qwen",
            '<tool_call>{"name":"f","arguments":{"x":"</tool_call>"}}</tool_call>',
            "",
            [("f", '{"x": "</tool_call>"}')],
        ),
        ("qwen", 'a <tool_call>{"name": "f", "argu', 'a <tool_call>{"name": "f", "argu', []),
        ("qwen", "<tool_call>[]</tool_call>", "<tool_call>[]</tool_call>", []),
        ("llama3", f"{CALL.replace('arguments', 'parameters')}; {CALL}", "", [F, F]),
        ("llama3", '{"name": "Ada"}', '{"name": "Ada"}', []),
        ("llama3", 'So <function=f>{"x": "窑"}</function>', "So", [F]),
        (
            "internlm",
            f"So<|action_start|><|plugin|>\n{CALL.replace('arguments', 'parameters')}<|action_end|>",
            "So",
            [F],
        ),
    ],
)
def test_calls(dialect, text, content, calls):
    assert sorted_out([text], dialect)[1:] == sorted_out(list(text), dialect)[1:] == (content, calls)


@pytest.mark.parametrize("dialect", TOOL_PARSERS)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), st.lists(st.integers(0, 150)), st.booleans())
def test_the_result_does_not_depend_on_the_pieces(dialect, text, cuts, opened):
    pieces = [text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    assert (
        sorted_out(pieces, dialect, opened)
        == sorted_out([*text, ""], dialect, opened)
        == sorted_out([text], dialect, opened)
    )


def test_a_template_shows_its_dialect():
    found = [tool_parser_of(template) for template in ("<tool_call>", "Environment: ipython", models.TEMPLATE)]
    assert found == [TOOL_PARSERS["qwen"], TOOL_PARSERS["llama3"], None]


def test_internlm_is_told_of_tools_in_special_tokens_and_its_own_reach_the_parser():
    definition, dialect = models.byte_tokenizer(), TOOL_PARSERS["internlm"]
    definition.add_special_tokens(list(dialect.markers))
    tokenizer = Tokenizer(definition.to_str().encode(), TextConfig((), models.TEMPLATE, {"eos_token": "<|end|>"}))
    called = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": F[1]}}]}
    messages = dialect.spell_out([called, {"role": "tool", "content": "<|plugin|>"}], [{"function": {"name": "f"}}])
    ids = tokenizer.encode_chat(messages, open_reply=False)
    assert tokenizer.decode(ids, skip_special_tokens=False) == (
        '<|start|>system name=<|plugin|>\n[{"name": "f"}]<|end|><|start|>assistant\n'
        '<|action_start|><|plugin|>\n{"name": "f", "parameters": {"x": "窑"}}<|action_end|><|end|>'
        "<|start|>environment name=<|plugin|>\n<|plugin|><|end|>"
    )
    assert ids.count(tokenizer.token_to_id("<|plugin|>")) == 3
    stream = Detokenizer(tokenizer, [], SamplingParams(markers=dialect.markers))
    stream.push(ids, last=True)
    assert sorted_out([stream.take()], "internlm")[2] == [F]


def rendered(given, own="own:{{ messages | map(attribute='content') | join('+') }}"):
    messages = [{"role": role, "content": role[0]} for role in ("user", "assistant", "user")]
    return ChatTemplate(TemplateOverride.read(given).applied_to(own, "<s>"), {}).render(
        messages, {"add_generation_prompt": True}
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_lmdeploys_template_file(tmp_path, encoding):
    fields = {"model_name": "mine", "system": "S:", "meta_instruction": "{{ 窑 %}'\"\\", "eosys": "\n", "user": "U:"}
    fields |= {"eoh": "\n", "assistant": "A:", "eoa": "</s>", "separator": "\n", "capability": "chat", "tool": None}
    (tmp_path / "t.json").write_text(json.dumps(fields, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    assert rendered(str(tmp_path / "t.json")) == "<s>S:{{ 窑 %}'\"\\\nU:u\nA:a</s>\nU:u\nA:"


def test_other_overrides(caplog):
    assert rendered("{{ messages | length }}" + "." * 300) == "3" + "." * 300
    assert rendered('{"model_name": "internlm2", "meta_instruction": "Be brief"}') == "own:Be brief+u+a+u"
    assert rendered("qwen") == "own:u+a+u"
    assert "'qwen' has no effect" in caplog.text
    for given_, expected in [
        ('{"usr": ""}', "'usr'"),
        ('{"eoa": ""}', "both"),
        ('{"user"', "JSON"),
        ("{% x %}", "line 1"),
    ]:
        with pytest.raises(lmkiln.UsageError, match=expected):
            TemplateOverride.read(given_)
