"""Build once, deploy many: a compile does no more than its output lacks, and always gives the same bytes."""

import dataclasses
import errno
import os
import shutil
import subprocess
import sys

import pytest

import lmkiln
from lmkiln.artifacts.plans import PlanKey
from lmkiln.artifacts.reader import Artifact
from lmkiln.compiler.frontend.checkpoint.hub import find_model
from lmkiln.options import CompileOptions
from lmkiln.passes.quantise import calibration
from lmkiln.pipeline import digests, lowering
from lmkiln.pipeline.plans import keys_for
from lmkiln.plugins import host_memory
from tests.conftest import QUICK_AWQ
from tests.support import ROOT, models
from tests.support.artifacts import contents, plans_of
from tests.support.hub import COMMITS, serving
from tests.support.vision import models as vision_models

ONNX = {"target": "onnx", "kv_bits": 16}


@pytest.fixture
def work(monkeypatch):
    """The blocks that are calibrated, and the plans that are built."""
    done = []

    def noting(module, name, note):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, **named: done.append(note(given)) or original(*given, **named))

    noting(calibration, "_quantise_block", lambda given: "block")
    noting(lowering, "build_plan", lambda given: str(given[1].key))
    return done


@pytest.fixture(scope="module")
def quantised(checkpoint, tmp_path_factory):
    return lmkiln.compile(checkpoint(), tmp_path_factory.mktemp("quantised"), **QUICK_AWQ, **ONNX)


def test_added_plans_are_those_that_one_compile_makes(checkpoint, quantised, tmp_path, work):
    artifact, wanted = (
        shutil.copytree(quantised, tmp_path / "artifact"),
        {"target": "onnx", "tp": [1, 2], "kv_bits": [16, 4]},
    )
    weights = next(artifact.glob("weights/*")).stat()
    assert lmkiln.compile(artifact, **wanted) == artifact
    assert work == ["onnx-tp1-float32+int8-kv4", "onnx-tp2-float32+int8-kv16", "onnx-tp2-float32+int8-kv4"]
    assert os.path.samestat(next(artifact.glob("weights/*")).stat(), weights), "the weights are not even copied"
    assert contents(artifact) == contents(lmkiln.compile(checkpoint(), tmp_path / "at-once", **QUICK_AWQ, **wanted))
    lmkiln.load(artifact, kv_bits=4).close()


def test_plans_added_to_a_copy_leave_the_original_alone(quantised, tmp_path):
    before = contents(quantised)
    copy = lmkiln.compile(quantised, tmp_path / "copy", target="ascend")
    assert (contents(quantised), plans_of(copy)[1:]) == (before, ["ascend-Ascend910B4-tp1-float16-kv16"])
    assert {path.stat().st_nlink for path in copy.rglob("*") if path.is_file()} == {1}
    Artifact(copy).check_files()


def test_cards_that_tensorrt_cannot_build_for_are_left_to_cuda(caplog):
    pytest.importorskip("tensorrt_rtx")
    fleet = CompileOptions(target=("cuda", "tensorrt"), arch=("sm_70", "sm_86"), kv_bits=(16,))
    keys = [(key.target, key.arch) for key in keys_for(fleet, "float16")]
    assert keys == [("cuda", "sm_70"), ("cuda", "sm_86"), ("tensorrt", "sm_86")]
    assert "sm_70 gets a cuda plan and no engine" in caplog.text
    for hopeless in ({"target": ("tensorrt",)}, {"arch": ("sm_70",)}):
        with pytest.raises(lmkiln.UsageError, match="dropped sm_70"):
            keys_for(dataclasses.replace(fleet, **hopeless), "float16")


def test_a_plan_of_another_type_takes_the_earlier_ones_place(artifact):
    lmkiln.compile(artifact, dtype="float16", **ONNX)
    assert plans_of(artifact) == ["onnx-tp1-float32-kv8", "onnx-tp1-float32-kv4", "onnx-tp1-float16-kv16"]
    assert sorted(path.name for path in artifact.glob("plans/*")) == sorted(plans_of(artifact))
    for kv_bits in (16, 8):
        lmkiln.load(artifact, kv_bits=kv_bits).close()


@pytest.mark.parametrize("can_link", [True, False])
def test_an_addition_that_fails_changes_nothing(quantised, tmp_path, monkeypatch, can_link):
    def fail(*given, **named):
        raise OSError(errno.ENOSPC if can_link else errno.EPERM, "It failed")

    artifact = shutil.copytree(quantised, tmp_path / "artifact")
    if not can_link:
        monkeypatch.setattr(os, "link", fail)
    with monkeypatch.context() as patch:
        patch.setattr(lowering, "build_plan", fail)  # by now the new probes are written, over a link to the old ones
        with pytest.raises(lmkiln.UsageError, match="It failed"):
            lmkiln.compile(artifact, target="onnx", kv_bits=8)
    assert (contents(artifact), list(tmp_path.iterdir())) == (contents(quantised), [artifact])
    Artifact(lmkiln.compile(artifact, target="onnx", kv_bits=8)).check_files()


def test_an_artifact_of_the_first_release_takes_new_plans(tmp_path):
    artifact = shutil.copytree(ROOT / "tests/data/format_v1/early", tmp_path / "artifact")
    lmkiln.compile(artifact, target="onnx", kv_bits=8)
    for kv_bits in (16, 8):
        with lmkiln.load(artifact, kv_bits=kv_bits) as engine:
            assert engine.generate(["Hello"], max_tokens=2, temperature=0)[0].token_ids == [250, 250]


def test_a_vision_model_takes_new_plans(tmp_path):
    model, wanted = vision_models.make_native(tmp_path / "model"), {"target": ["onnx", "ascend"], "kv_bits": 16}
    artifact = lmkiln.compile(lmkiln.compile(model, tmp_path / "added", **ONNX), **wanted)
    assert contents(artifact) == contents(lmkiln.compile(model, tmp_path / "at-once", **wanted))


def test_added_plans_keep_a_checkpoints_bfloat16(model, tmp_path):
    models.edit_json(model / "config.json", dtype="bfloat16")
    artifact = lmkiln.compile(lmkiln.compile(model, tmp_path / "out", **ONNX), target="ascend")
    assert plans_of(artifact)[-1] == "ascend-Ascend910B4-tp1-bfloat16-kv16"


@pytest.mark.parametrize(
    "setting", [{"quant": "awq"}, {"session_len": 9}, {"random_weights": True}, {"revision": "v1"}]
)
def test_an_artifacts_weights_cannot_be_changed(artifact, setting):
    with pytest.raises(lmkiln.UsageError, match=next(iter(setting)).replace("_", "-")):
        lmkiln.compile(artifact, **setting)


def test_the_same_inputs_give_the_same_bytes_wherever_they_lie(checkpoint, tmp_path):
    outputs = []
    for place in (tmp_path / "here", tmp_path / "else where"):
        model = shutil.copytree(checkpoint(), place / "model", copy_function=shutil.copyfile)
        (place / "text.txt").write_text("The kiln is hot. " * 40)
        (model / "README.md").write_text(str(place))
        plans = {"target": ["onnx", "ascend"], "tp": [1, 2], "kv_bits": 16}
        outputs.append(contents(lmkiln.compile(model, place / "out", calib=place / "text.txt", **QUICK_AWQ, **plans)))
    assert outputs[0] == outputs[1]
    assert not any(os.fsencode(tmp_path) in content for content in outputs[0].values())


def test_an_up_to_date_output_is_left_untouched(checkpoint, quantised, tmp_path, work):
    model = shutil.copytree(checkpoint(), tmp_path / checkpoint().name, copy_function=shutil.copyfile)
    artifact = shutil.copytree(quantised, tmp_path / "artifact")
    before = artifact.stat()
    lmkiln.compile(model, artifact, **QUICK_AWQ, **ONNX)
    lmkiln.compile(artifact, **ONNX)
    assert (work, os.path.samestat(artifact.stat(), before)) == ([], True)
    lmkiln.compile(model, artifact, force=True, **QUICK_AWQ, **ONNX)
    assert (len(work), contents(artifact)) == (5, contents(quantised))


def test_other_plans_need_no_new_calibration(checkpoint, quantised, tmp_path, work):
    artifact, wanted = shutil.copytree(quantised, tmp_path / "artifact"), {"target": "onnx", "tp": 2, "kv_bits": 8}
    lmkiln.compile(checkpoint(), artifact, **QUICK_AWQ, **wanted)
    assert work == ["onnx-tp2-float32+int8-kv8"]
    assert contents(artifact) == contents(lmkiln.compile(checkpoint(), tmp_path / "fresh", **QUICK_AWQ, **wanted))


def _flip_last_bit(path):
    times, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


CHANGES = {
    "a weight": lambda folder, patch: _flip_last_bit(folder / "model" / "model.safetensors"),
    "the template": lambda folder, patch: (folder / "model" / "chat_template.jinja").write_text("{{ messages }}"),
    "the text": lambda folder, patch: (folder / "text.txt").write_text("The kiln is cold. " * 9),
    "the output": lambda folder, patch: _flip_last_bit(next(folder.glob("out/weights/*"))),
    "lmkiln": lambda folder, patch: patch.setattr(digests, "_code", lambda packages: []),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_output_is_built_again_when_something_has_changed(model, tmp_path, monkeypatch, work, change):
    (tmp_path / "text.txt").write_text("The kiln is hot. " * 9)
    settings = {"quant": "smoothquant", "calib": tmp_path / "text.txt", "session_len": 16, **ONNX}
    lmkiln.compile(model, tmp_path / "out", **settings)
    CHANGES[change](tmp_path, monkeypatch)
    Artifact(lmkiln.compile(model, tmp_path / "out", **settings)).check_files()
    assert work.count("block") == 8


def test_an_artifact_on_the_hub(quantised, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(quantised, tmp_path / "hub", monkeypatch) as hub:
        with lmkiln.load("owner/model@v1") as remote, lmkiln.load(quantised) as local:
            assert remote.logits([1, 2, 3]).tolist() == local.logits([1, 2, 3]).tolist()
        hub.down = True
        assert len(plans_of(lmkiln.compile("owner/model", "more", revision=COMMITS["v1"], target="ascend"))) == 2
        lmkiln.load("owner/model@v1").close()
        with pytest.raises(lmkiln.UsageError, match="Name an output"):
            lmkiln.compile("owner/model")


def test_a_model_on_the_hub_is_never_taken_for_an_artifact(model, quantised, tmp_path, monkeypatch):
    shutil.copy(quantised / "manifest.json", model)
    with serving(model, tmp_path / "hub", monkeypatch) as hub:
        with pytest.raises(lmkiln.UsageError, match="not an lmkiln artifact"):
            lmkiln.load("owner/model")
        lmkiln.compile("owner/model", tmp_path / "out", **ONNX)
        shutil.rmtree(tmp_path / "hub")
        hub.fetched.clear()
        lmkiln.compile("owner/model", tmp_path / "out", **ONNX)
        assert "model.safetensors" not in hub.fetched, "the commit shows that the output is up to date"


def test_a_mistyped_path_is_not_sent_to_the_hub(quantised, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner").mkdir()
    with serving(quantised, tmp_path / "hub", monkeypatch), pytest.raises(lmkiln.UsageError, match="does not exist"):
        lmkiln.load("owner/model")


def test_too_little_disk_is_found_before_the_long_work(checkpoint, quantised, tmp_path, monkeypatch, work):
    usage, weights = shutil.disk_usage(tmp_path), Artifact(quantised).weight_bytes
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=weights))
    with pytest.raises(lmkiln.UsageError, match=r"at least 0\.\d MB of disk .* Make room"):
        lmkiln.compile(checkpoint(), tmp_path / "out", **QUICK_AWQ, **ONNX)
    assert (work, list(tmp_path.iterdir())) == ([], [])


def test_too_little_memory_is_found_before_the_long_work(checkpoint, quantised, tmp_path, monkeypatch, work):
    monkeypatch.setattr(host_memory, "_room_in_groups", lambda: [200_000])
    with pytest.raises(lmkiln.UsageError, match=r"Calibration needs at least 1\.\d MB of memory, and 0\.2 MB is free"):
        lmkiln.compile(checkpoint(), tmp_path / "out", **QUICK_AWQ, **ONNX)
    with pytest.raises(lmkiln.UsageError, match="too little free memory"):
        lmkiln.load(quantised)
    assert work == []


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/box", {"pod/memory.max": 900, "pod/memory.current": 700, "pod/box/memory.max": "max"}),
        ("0::/", {"memory.max": 900, "memory.current": 700}),
        ("1:cpu:/\n4:memory:/out/of/sight", {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 700}),
    ],
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(tmp_path, monkeypatch, membership, files):
    prefix = "total_" if "memory:" in membership else ""
    for name, value in {"memberships": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
        (tmp_path / name).with_name("memory.stat").write_text(f"{prefix}active_file 30\n{prefix}inactive_file 4\n")
    monkeypatch.setattr(host_memory, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    assert host_memory.free_memory() == 234


@pytest.mark.parametrize("flag", ["-v", "-d"])
def test_a_ulimit_counts(flag):
    script = (
        "from lmkiln.plugins.host_memory import free_memory; bytearray(free_memory() - (1 << 20)); print(free_memory())"
    )
    limited = ["bash", "-c", f'ulimit {flag} 200000 && exec "$@"', "-", sys.executable, "-c", script]
    assert 100e6 < int(subprocess.run(limited, capture_output=True, check=True).stdout) < 200_000 * 1024


@pytest.mark.parametrize(
    ("edited", "weights_change", "plans_change"),
    [
        ("runtime/server/app.py", False, False),
        ("cli/serve.py", False, False),
        ("plugins/kernels/gemm/gemm.cuh", False, True),
        ("compiler/backends/onnx/lowering.py", False, True),
        ("passes/quantise/awq.py", True, True),
        ("compiler/frontend/models/families.py", True, True),
    ],
)
def test_an_edit_outdates_only_what_that_code_makes(checkpoint, monkeypatch, edited, weights_change, plans_change):
    source, options, key = find_model(str(checkpoint())), CompileOptions(), PlanKey("onnx", None, 1, "float32", 16)
    content = digests._content
    assert (ROOT / edited).is_file() or (ROOT / "interface" / edited).is_file()
    monkeypatch.setattr(digests, "_code", digests._code.__wrapped__)
    before = digests.weights_digest(source, options, []), digests.plan_digest(key, options)
    monkeypatch.setattr(digests, "_content", lambda path: "edited" if path.match(edited) else content(path))
    after = digests.weights_digest(source, options, []), digests.plan_digest(key, options)
    assert (before[0] != after[0], before[1] != after[1]) == (weights_change, plans_change)
