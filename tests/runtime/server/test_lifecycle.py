"""Starting, queueing, draining and failing."""

import contextlib
import json
import re
import socket
import sys

import psutil
import pytest
import typer

import lmkiln
from lmkiln.cli import main, serve_command, vllm
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.loader import load_model
from tests.support import ROOT
from tests.support.server.running import (
    CHAT,
    COMPLETIONS,
    KEY,
    MESSAGES,
    PATIENCE,
    RESPONSES,
    closed_by_server,
    events,
    named_events,
    read,
    serving,
)

SLOW = {"prompt": "^slow", "max_tokens": 1000, "ignore_eos": True, "stream": True}


def test_extra_requests_wait_too_many_are_refused_and_sigterm_drains(served_artifact):
    template = json.dumps({"model_name": "own", "user": "Q: ", "eoh": "\n", "assistant": "A:", "stop_words": ["Q:"]})
    flags = ["--max-concurrent-requests", 1, "--max-queued-requests", 4, "--chat-template", template]
    with serving(served_artifact, *flags, "--log-level", "INFO", LMKILN_API_KEYS=f"other,{KEY}") as server:
        assert server.ask(COMPLETIONS, {"prompt": "a"}, key=None)[0] == 401
        running = server.send(COMPLETIONS, SLOW)
        server.wait_for("sequences_running", 1)
        waiting = server.send(CHAT, {"messages": [{"role": "user", "content": "~Yes.Q: more~"}]})
        last = server.send(COMPLETIONS, SLOW | {"max_tokens": 20})
        stalled = server.send(COMPLETIONS, b"{", **{"Content-Length": "99"})
        server.wait_for("open_requests", 4)
        assert (server.ask(COMPLETIONS, SLOW)[0], server.metric("prompt_tokens_total") <= 5) == (429, True)

        children = server.processes[1:]
        server.process.terminate()
        running.close()
        reply = json.loads(read(waiting)[1])
        assert (reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]) == ("Yes.", 19)
        assert events(read(last)[1])[-1]["choices"][0]["finish_reason"] == "length"
        assert (server.process.wait(PATIENCE), psutil.wait_procs(children, 0)[1]) == (0, [])
        assert (closed_by_server(stalled.sock), "waiting for 2 s" in server.log) == (b"", True)
        stalled.close()
        assert "Traceback" not in server.log


def test_ranks_under_torchrun_serve_and_drain(served_artifact, tmp_path):
    artifact = lmkiln.compile(served_artifact, tmp_path, target="onnx", tp=2, kv_bits=16)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with serving(artifact, launcher=[*torchrun, "--nproc-per-node=2"]) as server:
        running = server.send(COMPLETIONS, SLOW | {"max_tokens": 60})
        server.wait_for("sequences_running", 1)
        everyone = psutil.Process(server.process.pid).children(recursive=True)
        assert len(everyone) == 3  # the ranks, and the HTTP process
        server.process.terminate()
        assert events(read(running)[1])[-1]["choices"][0]["finish_reason"] == "length"
        server.process.wait(PATIENCE)
        assert (psutil.wait_procs(everyone, 0)[1], "error: " in server.log) == ([], False)


def test_a_failed_executor_fails_every_request_and_the_health_check(served_artifact):
    with serving(served_artifact) as server:
        bystander = server.send(COMPLETIONS, SLOW).getresponse()
        slow = {"max_tokens": 900, "ignore_eos": True, "stream": True}
        response = server.send(RESPONSES, slow | {"input": "^slow"}).getresponse()
        message = server.send(MESSAGES, slow | {"messages": [{"role": "user", "content": "^slow"}]}).getresponse()
        status, text = server.ask(COMPLETIONS, {"prompt": "^fail"})
        assert (status, "fell off the bus" in text) == (503, True)
        assert [server.ask("/health")[0], server.ask(COMPLETIONS, {"prompt": "a"})[0]] == [503, 503]
        assert events(bystander.read().decode())[-1]["error"]["type"] == "server_error"
        assert named_events(response.read().decode())[-1]["response"]["error"]["code"] == "server_error"
        assert named_events(message.read().decode())[-1]["error"]["type"] == "api_error"
        assert server.process.wait(PATIENCE) == 1
        assert server.log.endswith("RuntimeError: the device fell off the bus\n")
        assert "Traceback" not in server.log


def serve(*arguments):
    typer.main.get_command(main.app).main(["serve", *map(str, arguments)], standalone_mode=False)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--quant-policy", 4], "no plan for --kv-bits 4"),
        (["--quant-policy", 8, "--kv-bits", 4], "means --kv-bits 8"),
        (["--model-format", "awq"], "but the model is hf"),
        (["--device", "ascend"], "no plan for --target ascend"),
        (["--device", "cpu", "--target", "ascend"], "does not run on --device cpu"),
        (["--device", "maca"], "There is no --device 'maca'"),
        (["--cache-max-entry-count", 1.5], "a share"),
        (["--api-keys", ""], "--api-keys is empty"),
        (["--api-keys"], "needs a value"),
        (["--ssl", "stray"], "2 words belong to no flag"),
        (["--ssl"], "needs a certificate"),
        (["--speculate", "eagle", "--dp", 1], "There is no --speculate 'eagle'"),
        (["--reasoning-parser", "r2"], "Choose from: default, deepseek-r1"),
        (["--gpu-memory-utilization", 90], "a share"),
        (["--gpu-memory-utilization", 1e-6], "leave no memory for the KV cache"),
        (["--kv-cache-dtype", "nvfp4"], "There is no --kv-cache-dtype 'nvfp4'"),
        (["-q", "awq_marlin"], "but the model is hf"),
        (["-pp", 2], "--pipeline-parallel-size is not supported"),
        (["--speculative-config", "{}"], "--speculative-config is not supported"),
        (["--allowed-origins", "*"], "--allowed-origins takes a JSON list"),
        (["--default-chat-template-kwargs", "[]"], "must be an object"),
        (["--max-model-len"], "--max-model-len needs a value"),
        (["--hf-overrides", '{"rope_theta": 1}'], "already compiled"),
        (["--chat-template", "missing.json"], "nor a file"),
        (["--replicas", 3, "--max-replicas", 2], "fewer than --replicas"),
        (["--log-format", "xml"], "Choose from: text, json"),
    ],
)
def test_a_bad_flag_is_named(served_artifact, flags, expected):
    with pytest.raises(lmkiln.UsageError, match=expected):
        serve(served_artifact, "--port", 0, *flags)


def test_the_cpu_is_never_given_an_ascend_plan(checkpoint, tmp_path):
    lmkiln.compile(checkpoint(), tmp_path, target="ascend", kv_bits=16)
    with pytest.raises(lmkiln.UsageError, match="no plan for --target onnx"):
        serve(tmp_path, "--port", 0, "--device", "cpu")


@pytest.mark.parametrize("words", ["api_server M --api-keys a b", "--api-keys a b M", "--api-keys=a M --api-keys b"])
def test_keys_and_the_model_are_told_apart(words):
    given = typer.main.get_command(main.app).commands["serve"].make_context("serve", words.split()).params
    assert (given["model"], list(given["api_keys"]), given["host"]) == ("M", ["a", "b"], "127.0.0.1")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("M --max-model-len 32k -tp 2 --dtype half", "M --session-len 32000 --tp 2 --dtype float16"),
        ("M --max_model_len=1.5K --max-num-batched-tokens 2k", "M --session-len 1536 --max-prefill-token-num 2000"),
        ("--served-model-name a b --model M --max-model-len -1", "M --model-name a --model-name b"),
        ("--enforce-eager M --no-enable-chunked-prefill -dp 1 --kv-cache-dtype auto", "M"),
        ("M -dp 4", "M --replicas 4"),
        ("M --dp 4", "M --replicas 4"),
        ("M --kv-cache-dtype fp8 -q fp8 --api-key a b", "M --kv-bits 8 --quant fp8 --api-keys a b"),
        ('M --allowed-origins ["a","b"] --max-num-seqs 9', "M --allow-origins a b --max-batch-size 9"),
        ("--language-model-only M --allowed-media-domains a b", "M --text-only --image-host a --image-host b"),
        ("api_server M --cudagraph-capture-batch-sizes 1 2 --async 0 --role Hybrid --cp 1", "M"),
    ],
)
def test_another_engines_command_line_means_what_ours_does(theirs, ours):
    command = typer.main.get_command(main.app).commands["serve"]
    assert command.make_context("serve", theirs.split()).params == command.make_context("serve", ours.split()).params


def test_a_share_of_the_device_holds_the_weights_a_step_and_the_cache(served_artifact):
    with contextlib.closing(load_model(served_artifact)) as model:
        executor = model.executor
        page_bytes, weights = executor.plan.page_bytes(executor.key), sum(executor.session.weight_bytes.values())
        wanted = weights + executor.step_bytes(executor.context) + 100.5 * page_bytes
        executor.limits = Limits(device_share=wanted / psutil.virtual_memory().total)
        executor.size_pools()
        assert executor.page_count + 1 == 100  # the spare one counts


def test_the_docs_name_every_flag_of_another_engine():
    page = (ROOT / "docs" / "migrating.md").read_text()
    tables = [serve_command.RENAMED, serve_command.IGNORED, serve_command.REFUSED, vllm.CONVERTED]
    assert [flag for table in tables for flag in table if not re.search(f"`{flag}[` ]", page)] == []


def test_a_port_in_use_is_found_before_the_model_is_read():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(lmkiln.UsageError, match="already in use"):
        serve("/no/such/model", "--port", taken.getsockname()[1])


def test_a_failed_load_leaves_no_http_process_behind():
    before = set(psutil.Process().children())
    with pytest.raises(lmkiln.UsageError, match="does not exist"):
        serve("/no/such/model", "--port", 0)
    assert set(psutil.Process().children()) <= before
