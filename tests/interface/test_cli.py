import errno
import json
import logging
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import lmkiln
from lmkiln.cli.compile import artifact_for
from lmkiln.options import CompileOptions
from lmkiln.pipeline import stages


def test_help_imports_nothing_heavy():
    output = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lmkiln", "--help"], capture_output=True, text=True
    )
    assert "compile" in output.stdout
    assert not any(f" {heavy}\n" in output.stderr for heavy in ("torch", "numpy", "onnx_ir"))


def test_an_ascii_terminal_is_no_crash(onnx_artifact):
    command = [sys.executable, "-m", "lmkiln", "run", onnx_artifact, "Hi", "--max-tokens", "60", "--seed", "0"]
    output = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True)
    assert b"?" in output.stdout


def test_compile_then_inspect(lmkiln_cli, checkpoint, tmp_path):
    flags = ["--quant", "awq", "--calib-samples", 2, "--target", "onnx", "--kv-bits", 16]
    status, out, err = lmkiln_cli("compile", checkpoint(), "-o", tmp_path, *flags)
    assert (status, "groups of 64" in out, "KL " in out, " MB" in out, "Quantising" in err) == (0, *[True] * 4)
    [plan] = json.loads(lmkiln_cli("inspect", tmp_path, "--json")[1])["plans"]
    assert (plan["target"], plan["tp"], plan["kv_bits"], plan["ops"]["MatMulNBits"]) == ("onnx", 1, 16, 8)


def test_compile_takes_lmdeploys_command_line(lmkiln_cli, checkpoint, tmp_path):
    (tmp_path / "text.txt").write_text("The kiln is hot. " * 9)
    flags = (
        f"--calib-dataset {tmp_path}/text.txt --calib-samples 2 --calib-seqlen 64 --w-bits 4 --w-group-size 32 "
        f"--batch-size 1 --search-scale False --work-dir {tmp_path}/out --target onnx --kv-bits 16"
    )
    status, out, err = lmkiln_cli("compile", checkpoint(), *flags.split())
    assert (status, err.count("has no effect")) == (0, 2)
    assert "W4A16 in groups of 32" in out
    assert "on 128 tokens of text.txt" in out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--w-bits 3", "4 or 8"),
        ("--w-bits 8 --quant awq", "means --quant smoothquant"),
        ("--w-bits 8 --group-size 64", "--group-size has no effect"),
        ("--quant-head", "--quant-head has no effect"),
        ("--no-compensation", "--no-compensation has no effect"),
        ("--search-scale other", "no place for 'other'"),
    ],
)
def test_flags_that_contradict_each_other(lmkiln_cli, tmp_path, flags, expected):
    status, _, err = lmkiln_cli("compile", "model", "-o", tmp_path, *flags.split())
    assert status == 2
    assert expected in err


def test_run_prints_only_the_answer_and_a_chat_remembers(lmkiln_cli, onnx_artifact):
    messages = [{"role": "user", "content": "One"}]
    with lmkiln.load(onnx_artifact) as engine:
        [raw] = engine.generate(["One"], max_tokens=9)
        first = engine.chat(messages, max_tokens=9).text
        messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "Two"}]
        second = engine.chat(messages, max_tokens=9).text
    assert lmkiln_cli("run", onnx_artifact, "One", "--raw", "--max-tokens", 9)[:2] == (0, f"{raw.text}\n")
    assert lmkiln_cli("run", onnx_artifact, "--max-tokens", 9, stdin="One\n\nTwo\n")[:2] == (0, f"{first}\n{second}\n")


def test_run_compiles_a_model_once_and_again_when_it_changes(lmkiln_cli, model):
    def compiled():
        status, _, err = lmkiln_cli("run", model, "Hi", "--max-tokens", 1, "--target", "onnx")
        assert status == 0
        return "Building plans" in err

    assert [compiled(), compiled()] == [True, False]
    (model / "model.safetensors").touch()
    assert compiled()


def test_random_weights_need_only_a_config_and_say_so_everywhere(lmkiln_cli, checkpoint, tmp_path):
    (tmp_path / "config.json").write_bytes((checkpoint() / "config.json").read_bytes())
    flags = ["--random-weights", "--quant", "awq", "--target", "onnx"]
    assert "RANDOM WEIGHTS" in lmkiln_cli("compile", tmp_path, "-o", tmp_path / "out", *flags)[1]
    _, out, err = lmkiln_cli("bench", tmp_path / "out", "--batch", "1,3", "--context", 64, "--prefill", 100, "--json")
    report = json.loads(out)
    assert ("random weights" in err, report["random_weights"], report["prefill"]["tokens"]) == (True, True, 100)
    assert [round(row["tokens_per_s"] * row["step_ms"] / 1e3) for row in report["decode"]] == [1, 3]


def test_bench_compares_two_artifacts(lmkiln_cli, onnx_artifact):
    flags = ["--batch", 2, "--context", 64, "--prefill", 0]
    report = json.loads(lmkiln_cli("bench", onnx_artifact, onnx_artifact, *flags, "--json")[1])
    assert report["ratios"] == {
        "2": report["decode"][0]["tokens_per_s"] / report["baseline"]["decode"][0]["tokens_per_s"]
    }
    out = lmkiln_cli("bench", onnx_artifact, onnx_artifact, *flags, "--traffic", 2)[1]
    assert "\nagainst " in out
    assert re.search(r"traffic, 2 clients, size \d+% .* tokens/s .*x .* first token .* between tokens", out)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["x" * 400], "but the context holds 320"),
        (["Hi", "--temperature", "nan"], "temperature must be"),
        (["Hi", "--quant", "awq"], "already compiled"),
    ],
)
def test_a_mistake_exits_2_with_one_message(lmkiln_cli, onnx_artifact, arguments, expected):
    status, out, err = lmkiln_cli("run", onnx_artifact, *arguments)
    assert (status, out, err.count("error: ")) == (2, "", 1)
    assert expected in err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("compile artifact -o artifact/more", "lies inside the artifact"),
        ("compile lmkiln.toml", "write --config lmkiln.toml"),
        ("compile https://example.invalid/owner/name -o out", "as owner/name"),
        ("run artifact Hi --tp 2", "`lmkiln compile artifact --tp 2` adds plans"),
        ("inspect artifact --report lmkiln.toml", "an .html file"),
        ("inspect artifact --report artifact/report.html", "outside artifact"),
        ("inspect artifact --report absent/report.html", "Cannot write"),
    ],
)
def test_a_slip_is_told_its_cure(lmkiln_cli, artifact, monkeypatch, arguments, expected):
    monkeypatch.chdir(artifact.parent)
    artifact.with_name("lmkiln.toml").touch()
    status, out, err = lmkiln_cli(*arguments.split())
    assert (status, out) == (2, "")
    assert expected in err


def test_a_file_of_settings_then_more_plans_then_a_report(lmkiln_cli, model, tmp_path):
    (tmp_path / "a.toml").write_text(
        "model = 'model'\noutput = 'out'\ntarget = 'onnx'\nkv-bits = 8\nrandom-weights = true"
    )
    status, out, _ = lmkiln_cli("compile", "--config", tmp_path / "a.toml", "--kv-bits", 16, "--no-random-weights")
    assert (status, "RANDOM" in out) == (0, False)
    assert lmkiln_cli("compile", tmp_path / "out", "--target", "ascend")[0] == 0
    plans = json.loads(lmkiln_cli("inspect", tmp_path / "out", "--json", "--report", tmp_path / "r.html")[1])["plans"]
    assert [(plan["target"], plan["kv_bits"]) for plan in plans] == [("onnx", 16), ("ascend", 16)]
    assert plans[1]["key"] in (tmp_path / "r.html").read_text("utf-8")


def test_doctor_speaks_json(lmkiln_cli):
    assert json.loads(lmkiln_cli("doctor", "--json")[1])["targets"]["onnx"]["run"]["possible"]


def test_benchs_defaults_fit_a_short_context(lmkiln_cli, onnx_artifact):
    report = json.loads(lmkiln_cli("bench", onnx_artifact, "--batch", 1, "--json")[1])
    assert (report["decode"][0]["context"], report["prefill"]["tokens"]) == (160, 319)


def test_a_failed_check_exits_1(lmkiln_cli, artifact):
    (artifact / "probes.safetensors").write_bytes(b"")
    status, out, err = lmkiln_cli("run", artifact, "Hi")
    assert (status, out, len(err.splitlines())) == (1, "", 1)


@pytest.mark.parametrize("debug", ["0", "1"])
def test_a_failure_shows_its_cause_only_when_debugging(lmkiln_cli, model, tmp_path, monkeypatch, debug):
    monkeypatch.setenv("LMKILN_DEBUG", debug)
    (model / "config.json").write_text("{")
    status, _, said = lmkiln_cli("compile", model, "-o", tmp_path / "out")
    assert (status, said.splitlines()[-1].startswith("error: ")) == (2, True)
    assert ("Traceback" in said and "JSONDecodeError" in said) == (debug == "1")


def test_an_unexpected_os_error_is_not_blamed_on_the_user(checkpoint, tmp_path, monkeypatch):
    def fail(*arguments, **named):
        raise OSError(errno.EBADF, "Bad file descriptor")

    monkeypatch.setattr("lmkiln.pipeline.lowering.build_plan", fail)
    with pytest.raises(OSError, match="Bad file descriptor"):
        lmkiln.compile(checkpoint(), tmp_path / "out", target="onnx", kv_bits=16)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("lite auto_awq MODEL --work-dir OUT", "lmkiln compile MODEL --work-dir DIR"),
        ("convert llama MODEL --tp 2", "lmkiln compile MODEL -o DIR"),
        ("chat MODEL --help", "lmkiln run MODEL"),
        ("compile MODEL -o OUT --w-bits 4 --calib-dataset ptb", "Leave the flag out for the built-in text"),
        ("serve MODEL --port 0 --model-format awq", "but the model is hf"),
    ],
)
def test_lmdeploys_habits_get_a_pointer_before_any_compile(lmkiln_cli, checkpoint, tmp_path, command, expected):
    places = {"MODEL": checkpoint(), "OUT": tmp_path / "out"}
    status, _, error = lmkiln_cli(*(places.get(word, word) for word in command.split()))
    assert (status, expected in error) == (2, True)
    assert not [*tmp_path.iterdir(), *Path(os.environ["LMKILN_CACHE"]).iterdir()]


def test_two_commands_on_a_cold_cache_share_one_compile(checkpoint, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "lmkiln")
    run, runs, second = stages._run, [], []

    def compile_cached():
        return artifact_for(str(checkpoint()), CompileOptions.of(target="onnx"))

    def run_while_another_waits(*arguments):
        runs.append(arguments)
        second.append(pool.submit(compile_cached))
        while "Waiting for another compile" not in caplog.text and not second[0].done():
            time.sleep(0.01)
        run(*arguments)

    monkeypatch.setattr(stages, "_run", run_while_another_waits)
    with ThreadPoolExecutor(1) as pool:
        assert compile_cached() == second[0].result()
    assert len(runs) == 1
