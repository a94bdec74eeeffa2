"""Chat, completions and the small routes, as OpenAI's client and LMDeploy's meet it."""

import json
import re
import socket

import pydantic
import pytest

import lmkiln
from tests.support.server import tool_loop
from tests.support.server.running import CHAT, COMPLETIONS, KEY, MESSAGES, RESPONSES, events, openai, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
CITY |= {"additionalProperties": False, "$defs": {"city": {"enum": ["Oslo", "窑"]}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]


@pytest.fixture(scope="module")
def engine(served_artifact):
    with lmkiln.load(served_artifact) as engine:
        yield engine


def chat(server, messages, **settings):
    """Each choice, having checked that a stream adds up to the same."""
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    settings = {"model": "tiny", "messages": messages, **settings}
    whole = server.client.chat.completions.create(**settings)
    *chunks, last = server.client.chat.completions.create(
        **settings, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert whole.usage.completion_tokens <= settings.get("max_tokens", 1000) * len(whole.choices)
    results = []
    for choice in whole.choices:
        pieces = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        assert pieces[0].delta.role == choice.message.role == "assistant"
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
        results.append((*joined([choice.message]), choice.finish_reason))
        assert joined([piece.delta for piece in pieces]) == joined([choice.message])
    return results


def joined(messages):
    reasoning = "".join(getattr(message, "reasoning_content", "") for message in messages)
    calls = []
    for call in (call for message in messages for call in message.tool_calls or []):
        calls += [[call.function.name, ""]] if call.id else []
        calls[-1][1] += call.function.arguments
    return reasoning, "".join(m.content or "" for m in messages), [(name, json.loads(text)) for name, text in calls]


def test_answers_are_the_python_apis(server, engine):
    settings = {"max_tokens": 20, "n": 3, "seed": 5, "top_p": 0.9, "frequency_penalty": 0.5, "logit_bias": {"70": 3}}
    extra = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.1, "min_new_tokens": 3}
    expected = [("", done.text, [], done.finish_reason) for done in engine.generate([HELLO], **settings, **extra)]
    assert chat(server, HELLO, **settings, extra_body=extra) == expected


@pytest.mark.parametrize("prompts", [["Once", "upon"], [[1, 2, 3], [4]]])
def test_completions_take_several_texts_or_lists_of_ids(server, engine, prompts):
    expected = engine.generate(prompts, max_tokens=16, n=2, seed=0)
    reply = server.client.completions.create(
        model="tiny", prompt=prompts, n=2, seed=0, extra_body={"return_token_ids": True}
    )
    assert [(c.index, c.text, c.gen_tokens) for c in reply.choices] == [
        (i, d.text, d.token_ids) for i, d in enumerate(expected)
    ]
    assert reply.usage.prompt_tokens == sum(map(len, prompts))


@pytest.mark.parametrize(
    ("said", "settings", "expected"),
    [
        ("a窑🔥b", {}, ("", "a窑🔥b", [], "stop")),
        ("abc", {"max_tokens": 3}, ("", "abc", [], "length")),
        ("abc", {"max_tokens": 4}, ("", "abc", [], "stop")),
        ("abc", {"max_tokens": 2, "max_completion_tokens": 16}, ("", "ab", [], "length")),
        ("a\nb\n\nc", {"stop": "\n\n"}, ("", "a\nb", [], "stop")),
        ("a.b.c", {"stop": ".", "extra_body": {"min_new_tokens": 3}}, ("", "a.b", [], "stop")),
        ("<think>\nHm.\n</think>\n\nYes", {}, ("Hm.", "Yes", [], "stop")),
        ("<think>Hm.</think>Yes", {"stop": ["</think>Yes, and far more"]}, ("Hm.", "Yes", [], "stop")),
        ("Hm.</think>Yes", {"extra_body": {"enable_thinking": True}}, ("Hm.", "Yes", [], "stop")),
        ("Yes", {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, ("", "Yes", [], "stop")),
        ('So <tool_call>{"name": "time"}</tool_call>', {"tools": TOOLS}, ("", "So", [("time", {})], "tool_calls")),
        (
            '<tool_call>{"name": "time"}',
            {"tools": TOOLS, "tool_choice": "none"},
            ("", '<tool_call>{"name": "time"}', [], "stop"),
        ),
    ],
)
def test_what_the_model_says_is_sorted_alike_streamed_or_not(server, said, settings, expected):
    assert chat(server, f"~{said}~", **settings) == [expected]


def test_a_schema_holds_once_the_thinking_is_over(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    [(thought, text, _, end)] = chat(
        server, "~Hm</think>No~", response_format=wanted, extra_body={"enable_thinking": True}
    )
    assert (thought, json.loads(text)["city"] in ("Oslo", "窑"), end) == ("Hm", True, "stop")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "time"}}])
def test_a_required_call_has_valid_arguments(server, choice):
    [(_, text, [(name, arguments)], end)] = chat(
        server, HELLO, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, reasoning_effort="none"
    )
    assert (text, end, arguments["city"] in ("Oslo", "窑")) == ("", "tool_calls", True)
    assert name in (("weather", "time") if choice == "required" else ("time",))


def test_a_call_and_its_result_go_back_in_as_they_came_out(server):
    asked = [{"role": "user", "content": '~<tool_call>{"name": "time", "arguments": {"a": 1}}</tool_call>~'}]
    first = server.client.chat.completions.create(model="tiny", messages=asked, tools=TOOLS)
    message = first.choices[0].message
    history = [*asked, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "9"}]
    second = server.client.chat.completions.create(model="tiny", messages=history, tools=TOOLS, max_tokens=1)
    assert message.content is None
    assert second.usage.prompt_tokens - first.usage.prompt_tokens == len('time{"a": 1}..tool\n9..assistant\n')
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 64


class Place(pydantic.BaseModel):
    city: str


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_with_parse(server, streamed):
    history, tools = [{"role": "user", "content": tool_loop.QUESTION}], tool_loop.Tools()
    offered = [openai.pydantic_function_tool(Place, name=name) for name in tool_loop.NAMES]
    for _ in range(3):
        if streamed:
            with server.client.chat.completions.stream(model="tiny", messages=history, tools=offered) as stream:
                reply = stream.get_final_completion()
        else:
            reply = server.client.chat.completions.parse(model="tiny", messages=history, tools=offered)
        history.append(message := reply.choices[0].message)
        for call in message.tool_calls or []:
            result = tools.run(call.function.name, call.function.parsed_arguments.model_dump())
            history.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert (tools.calls, message.content) == (tool_loop.CALLS, tool_loop.ANSWER)
    said = [{"role": "user", "content": '~{"city":"窑"}~'}]
    parsed = server.client.chat.completions.parse(model="tiny", messages=said, response_format=Place)
    assert parsed.choices[0].message.parsed == Place(city="窑")


def test_arguments_stream_as_they_are_written(server):
    slowly = [{"role": "user", "content": f"^slow~{tool_loop.call('time', 'Oslo, the capital of Norway')}~"}]
    chunks = server.client.chat.completions.create(
        model="tiny", messages=slowly, tools=TOOLS, max_tokens=96, stream=True
    )
    first, *later = (call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or [])
    assert (first.function.name, len(later) > 1, {call.id for call in later}) == ("time", True, {None})


def test_logprobs_and_echo(server, engine):
    [done] = engine.generate(["a窑"], max_tokens=5, logprobs=2, echo=True)
    settings = {"model": "tiny", "prompt": "a窑", "logprobs": 2, "echo": True}
    [choice] = server.client.completions.create(**settings, max_tokens=5).choices
    expected = [None, *(pytest.approx(score.logprob, abs=1e-4) for score in done.prompt_logprobs + done.logprobs)]
    assert (choice.text, choice.logprobs.token_logprobs) == (done.text, expected)
    assert (choice.logprobs.tokens[:2], choice.logprobs.text_offset[:5]) == (["a", "bytes:\\xe7"], [0, 1, 1, 1, 2])
    pieces = [chunk.choices[0] for chunk in server.client.completions.create(**settings, max_tokens=5, stream=True)]
    assert [value for piece in pieces for value in piece.logprobs.token_logprobs] == expected
    scored = server.client.completions.create(**settings, max_tokens=0)
    assert (scored.choices[0].logprobs.token_logprobs, scored.usage.completion_tokens) == (expected[:4], 0)

    said = [{"role": "user", "content": "~窑~"}]
    reply = server.client.chat.completions.create(model="tiny", messages=said, logprobs=True, top_logprobs=3)
    scores = reply.choices[0].logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores).decode() == "窑<|end|>"
    assert all(len(score.top_logprobs) == 3 and score.top_logprobs[0].token == score.token for score in scores)


def test_special_tokens_count_in_raw_text_but_not_in_a_message(server):
    raw = json.loads(server.ask("/v1/encode", {"input": "a<|end|>", "do_preprocess": False, "add_bos": True})[1])
    framed = json.loads(server.ask("/v1/encode", {"input": ["a<|end|>"], "do_preprocess": True})[1])
    assert (raw, framed["input_ids"][0].count(257)) == ({"input_ids": [64, 257], "length": 2}, 1)


def test_tokenize_detokenize_and_version(server):
    def answer(path, body=None):
        return json.loads(server.ask(path, body)[1])

    found = answer("/tokenize", {"prompt": "a<|end|>", "return_token_strs": True})
    assert found == {"count": 2, "max_model_len": 1000, "tokens": [64, 257], "token_strs": ["a", "<|end|>"]}
    request = {"messages": HELLO, "tools": TOOLS, "enable_thinking": True, "max_tokens": 1}
    found = answer("/tokenize", request)
    assert found["count"] == answer(CHAT, request)["usage"]["prompt_tokens"]
    assert answer("/detokenize", found)["prompt"].endswith("Hello<|end|><|start|>assistant\n<think>\n")
    assert answer("/tokenize", {"messages": [{"role": "user", "content": "a" * 2000}]})["count"] > 2000
    for path, body in [("/tokenize", {}), ("/detokenize", {"tokens": [-1]}), ("/detokenize", {"tokens": [2**64]})]:
        assert server.ask(path, body)[0] == 400
    assert answer("/version") == {"version": lmkiln.__version__}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "a" * 1000}], "stream": True}),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 10**6}]}),
        (COMPLETIONS, {"prompt": [1] * 1000}),
        (RESPONSES, {"input": "a" * 1000}),
    ],
)
def test_a_prompt_that_is_too_long_gets_the_code_and_words_that_clients_look_for(server, path, body):
    status, text = server.ask(path, body)
    error = json.loads(text)["error"]
    assert (status, error["code"]) == (400, "context_length_exceeded")
    assert re.match("This model's maximum context length is 1000 tokens.*prompt is too long", error["message"])


SHARED = {"model": "tiny", "temperature": 0.7, "top_p": 1.0, "n": 1, "stop": None, "user": None}
SHARED |= {"repetition_penalty": 1.0, "ignore_eos": False, "skip_special_tokens": True, "kwargs": {}}
OF_CHAT = {"messages": [{"role": "user", "content": "~Hi~"}], "max_tokens": None, "presence_penalty": 0.0}
OF_COMPLETIONS = {"prompt": "~Hi~", "max_tokens": 16, "suffix": None, "top_k": 40}
V4, V8 = {"session_id": -1}, {"spaces_between_special_tokens": True}
V8_CHAT = V8 | {"min_new_tokens": None, "min_p": 0.0, "logprobs": False, "top_logprobs": 0}


@pytest.mark.parametrize(
    "body",
    [OF_CHAT | V4, OF_CHAT | V4 | {"messages": "~Hi~"}, OF_CHAT | V8_CHAT, OF_COMPLETIONS | V4, OF_COMPLETIONS | V8],
)
def test_lmdeploys_clients(server, body):
    path = CHAT if "messages" in body else COMPLETIONS
    status, text = server.ask(path, SHARED | body | {"stream": False})
    [choice] = json.loads(text)["choices"]
    assert (status, "\n" in text, choice.get("text") or choice["message"]["content"]) == (200, False, "Hi")
    pieces = [event["choices"][0] for event in events(server.ask(path, SHARED | body | {"stream": True})[1])]
    assert "".join(piece["text"] if "text" in piece else piece["delta"]["content"] for piece in pieces) == "Hi"


def test_keys(server):
    for key in (None, "wrong", KEY[:-1], "kéy"):
        status, text = server.ask(COMPLETIONS, {"prompt": "a"}, key=key)
        assert (status, json.loads(text)["error"]["code"]) == (401, "invalid_api_key")
        assert json.loads(text)["detail"]["error"]["code"] == "invalid_api_key"
    assert server.ask(COMPLETIONS, {"prompt": "a"}, key="other-key")[0] == 200
    assert server.ask(COMPLETIONS, {"prompt": "a"}, key="wrong", **{"X-Api-Key": KEY})[0] == 200
    for path in (RESPONSES, MESSAGES, f"{MESSAGES}/count_tokens", "/tokenize", "/detokenize", "/version"):
        assert server.ask(path, None if path == "/version" else {}, key=None)[0] == 401
    assert [server.ask(path, key=None)[0] for path in ("/health", "/v1/models")] == [200, 200]
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    assert "POST /v1/completions" in server.log
    assert KEY not in server.log


def test_the_flags_take_effect_or_say_that_they_have_none(server):
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [("tiny", 1000)]
    assert all(f"{flag} has no effect" in server.log for flag in ("--backend", "--eager-mode"))
    assert "--max-prefill-token-num is lowered to 512" in server.log
    with pytest.raises(openai.NotFoundError, match="This server has 'tiny'"):
        server.client.completions.create(model="other", prompt="a")
    for origin, allowed in (("http://app.test", "http://app.test"), ("http://other.test", None)):
        assert (
            server.send("/v1/models", Origin=origin).getresponse().getheader("access-control-allow-origin") == allowed
        )


def schema(content):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": content}}}


@pytest.mark.parametrize(
    ("body", "status", "expected"),
    [
        ({"temperature": float("nan")}, 400, "temperature must be"),
        ({"temperature": float("inf")}, 400, "temperature must be"),
        ({"temperature": "hot"}, 400, "temperature must be a finite number"),
        ({"logprobs": True, "top_logprobs": 10**6}, 400, "top_logprobs must be"),
        ({"logit_bias": {"301": 1}}, 400, "outside the model's vocabulary"),
        ({"max_tokens": 0}, 400, "max_tokens must be"),
        ({"n": 129}, 400, "n must be"),
        ({"stop": ["a" * 257]}, 400, "stop must be a string of 1 to 256 characters"),
        ({"messages": []}, 400, "messages: "),
        ({"messages": [{"role": "end", "content": "a"}]}, 400, "messages.0.role: "),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "(?i)unicode"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, 400, "no images"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, 400, "Each of tool_calls"),
        ({"tools": [{"type": "function"}]}, 400, "Each of tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, 400, "not among the tools"),
        (schema({"$ref": "#/nowhere"}), 400, "cannot be enforced"),
        (schema({"$ref": "#"}), 400, "cannot be enforced"),
        (schema({"description": "a" * 70_000}), 400, "may have 65536"),
        (lambda: b"[" * 100_000, 400, "nested 64 deep"),
        (lambda: b"[" + b"0," * 2**20 + b"0]", 400, "values at most"),
        (lambda: b"[" + b"{}," * 2**16 + b"{}]", 400, "objects at most"),
        (lambda: b" " * (2**25 + 1), 413, "32 MiB"),
        (lambda: iter([b" " * 2**20] * 33), 413, "32 MiB"),
        (lambda: b'{"messages": ', 400, "not valid JSON"),
        (lambda: b"[]", 400, "must be a JSON object"),
        (lambda: b'{"messages": "\xff"}', 400, "parsing the body"),
        (lambda: "{}".encode("utf-16"), 400, "UTF-8"),
    ],
)
def test_a_bad_request_is_refused_in_openais_shape(server, body, status, expected):
    found, text = server.ask(CHAT, body() if callable(body) else {"messages": HELLO} | body)
    error = json.loads(text)["error"]
    assert (found, error["type"], sorted(error)) == (
        status,
        "invalid_request_error",
        ["code", "message", "param", "type"],
    )
    assert re.search(expected, error["message"])
    assert server.ask(COMPLETIONS, {"prompt": '\\"[' * 100, "max_tokens": 1})[0] == 200


def test_a_request_may_ask_for_only_so_much(server):
    assert "128 choices" in server.ask(COMPLETIONS, {"prompt": ["a"] * 65, "n": 2})[1]
    assert "1,048,576" in server.ask(COMPLETIONS, {"prompt": "a" * 900, "n": 99, "echo": True, "logprobs": 20})[1]


def test_headers_without_end_are_cut_off(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nFiller: " + b"x" * 70_000)
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_nan_logits_fail_their_own_request_alone(server):
    status, text = server.ask(COMPLETIONS, {"prompt": "^nan", "stream": True})
    assert (status, "NaN" in text, server.ask("/health")[0]) == (500, True, 200)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server, stream):
    before = server.metric("generated_tokens_total")
    connection = server.send(COMPLETIONS, {"prompt": "^slow", "max_tokens": 900, "ignore_eos": True, "stream": stream})
    server.wait_for("sequences_running", 1)
    connection.close()
    server.wait_for("cache_pages_used", 0)
    assert server.metric("generated_tokens_total") - before < 450


def test_metrics_count_the_work(server):
    names = ["generated_tokens_total", "prompt_tokens_total", "time_to_first_token_seconds_count"]
    before = [server.metric(name) for name in names]
    server.client.completions.create(model="tiny", prompt="~abc~")
    assert [server.metric(name) - earlier for name, earlier in zip(names, before, strict=True)] == [4, 5, 1]
    assert all(server.metric(f'step_seconds_total{{phase="{phase}"}}') > 0 for phase in ("prefill", "decode"))


@pytest.mark.network
@pytest.mark.real_model
def test_the_real_smollm2(tmp_path):
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    with serving(name, "--target", "onnx", module="lmkiln", LMKILN_CACHE=str(tmp_path)) as server:
        [(_, text, _, end)] = chat(server, question, model=name, max_tokens=24)
        assert ("Paris" in text, end) == (True, "stop")
        fields = {"capital": {"type": "string", "maxLength": 40}}
        wanted = schema(
            {"type": "object", "properties": fields, "required": ["capital"], "additionalProperties": False}
        )
        [(_, text, _, _)] = chat(server, f"{question} Answer in JSON.", model=name, **wanted)
        assert "Paris" in json.loads(text)["capital"]
        [choice] = server.client.completions.create(model=name, prompt="1, 2, 3,", stop=", 6").choices
        assert (choice.text, choice.finish_reason) == (" 4, 5", "stop")
