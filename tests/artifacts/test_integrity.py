"""Writing never loses anything, and reading never trusts a damaged file."""

import errno
import hashlib
import shutil
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lmkiln
from lmkiln.artifacts import atomic, checksums, writer
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.sharding import Slice
from tests.support import ROOT, models
from tests.support.artifacts import contents


def test_it_runs_after_a_move_and_without_its_source(model, tmp_path):
    with lmkiln.load(lmkiln.compile(model, tmp_path / "first", target="onnx")) as engine:
        expected = engine.chat([{"role": "user", "content": "Hi"}], max_tokens=5)
    shutil.rmtree(model)
    with lmkiln.load((tmp_path / "first").rename(tmp_path / "窑 moved")) as engine:
        assert engine.chat([{"role": "user", "content": "Hi"}], max_tokens=5) == expected


def test_the_graphs_external_data_points_into_the_shards(model, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 300_000)
    artifact = Artifact(lmkiln.compile(model, tmp_path / "out", target="onnx"))
    assert len(artifact.weight_files) > 2
    for weight in onnx.load(artifact.folder / "graph.onnx").graph.initializer:
        assert torch.equal(torch.tensor(onnx.numpy_helper.to_array(weight)), artifact.tensor(weight.name))


@pytest.mark.parametrize("stranger", ["notes.txt", "weights/mine.bin"])
def test_a_folder_that_holds_something_else_is_left_alone(checkpoint, artifact, stranger):
    (artifact / stranger).write_text("mine")
    before = contents(artifact)
    with pytest.raises(lmkiln.UsageError, match=f"holds {stranger}, which is not part of an lmkiln artifact"):
        lmkiln.compile(checkpoint(), artifact)
    assert contents(artifact) == before


def test_the_models_own_folder_is_no_output(model):
    with pytest.raises(lmkiln.UsageError, match="not part of an lmkiln artifact"):
        lmkiln.compile(model, model)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_an_earlier_artifact_is_replaced(checkpoint, artifact, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda first, second: False)
    lmkiln.compile(checkpoint("qwen2"), artifact, target="onnx")
    assert Artifact(artifact).manifest.source.family == "qwen2"
    assert list(artifact.parent.iterdir()) == [artifact]


@pytest.mark.parametrize("victim", ["writer.ArtifactWriter.add_weights", "atomic._exchange"])
def test_a_killed_compile_leaves_the_earlier_artifact_whole(checkpoint, artifact, victim):
    before = contents(artifact)
    script = f"""
import os, signal, sys, lmkiln
from lmkiln.artifacts import atomic, writer
{victim} = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
lmkiln.compile(*sys.argv[1:], target="onnx")
"""
    assert subprocess.run([sys.executable, "-c", script, checkpoint("qwen2"), artifact]).returncode == -signal.SIGKILL
    assert contents(artifact) == before
    lmkiln.load(artifact).close()

    lmkiln.compile(checkpoint("qwen2"), artifact, target="onnx")
    assert list(artifact.parent.iterdir()) == [artifact], "the next compile clears what was left"


def test_a_full_disk_leaves_the_earlier_artifact_whole(checkpoint, artifact, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(artifact)
    monkeypatch.setattr(writer.ArtifactWriter, "add_weights", full)
    with pytest.raises(lmkiln.Error, match="No space left"):
        lmkiln.compile(checkpoint("qwen2"), artifact, target="onnx")
    assert contents(artifact) == before


def test_two_compiles_to_one_folder(checkpoint, tmp_path):
    with atomic.staged(tmp_path / "out"), pytest.raises(lmkiln.UsageError, match="Another compile"):
        lmkiln.compile(checkpoint(), tmp_path / "out")


DAMAGE = {
    "does not match its checksum": lambda path: path.write_bytes(path.read_bytes()[:-2] + b"\1\1"),
    "should have": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "lacks": lambda path: path.unlink(),
}


@pytest.mark.parametrize("expected", DAMAGE)
@pytest.mark.parametrize("pattern", ["weights/*", "plans/*kv16/model.onnx", "tokenizer.json", "probes.safetensors"])
def test_a_damaged_file_is_named(artifact, pattern, expected):
    [path] = artifact.glob(pattern)
    DAMAGE[expected](path)
    with pytest.raises(lmkiln.CheckError, match=expected) as caught:
        lmkiln.load(artifact)
    assert path.name in str(caught.value)


@pytest.mark.parametrize("damage", ["should have", "lacks"])
def test_a_load_misses_even_a_file_that_it_does_not_use(artifact, damage):
    DAMAGE[damage](artifact / "graph.onnx")
    with pytest.raises(lmkiln.CheckError, match=f"graph.onnx.*{damage}|{damage} graph.onnx"):
        lmkiln.load(artifact)


def flip_bit(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 16]))


def test_one_flipped_bit_anywhere_in_the_weights_is_caught(artifact):
    [path] = artifact.glob("weights/*")
    names, size = [weight.name for weight in onnx.load(artifact / "graph.onnx").graph.initializer], path.stat().st_size
    for offset in (0, 7, 8, 100, size - 1, *np.random.default_rng(0).integers(size, size=20)):
        flip_bit(path, offset)
        with pytest.raises(lmkiln.CheckError, match=f"{path.name} does not match its checksum"):
            list(map(Artifact(artifact).tensor, names))
        flip_bit(path, offset)
    Artifact(artifact).check_files()


@given(st.data())
def test_a_cut_checks_every_byte_of_its_own_and_no_chunk_beyond(data):
    side, dtype = 16, data.draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32]))
    shape = data.draw(st.lists(st.integers(1, 70), min_size=1, max_size=2))
    axis, repeat = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.sampled_from([1, 4]))
    edges = st.lists(st.integers(0, shape[axis] * repeat), min_size=2, max_size=2, unique=True).map(sorted)
    cut = Slice(axis, tuple(data.draw(st.lists(edges, min_size=1, max_size=3))), repeat)
    tensor, place = torch.zeros(shape, dtype=dtype), [data.draw(st.integers(0, size - 1)) for size in shape]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checksums, "CHUNK_SIDE", side)
        digests = checksums.chunk_digests(tensor)
    tensor[tuple(place)] = 1
    assert not checksums.chunks_match(tensor, digests, None)
    if cut.apply(tensor).any():
        assert not checksums.chunks_match(tensor, digests, cut)
    elif all(not start - side < place[axis] < end + side for start, end in cut.stored_spans):
        assert checksums.chunks_match(tensor, digests, cut)


def test_a_load_hashes_each_weight_once(onnx_artifact, monkeypatch):
    sizes, sha256 = [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda content: sizes.append(memoryview(content).nbytes) or sha256(content))
    monkeypatch.delattr(hashlib, "file_digest")
    lmkiln.load(onnx_artifact).close()
    files = Artifact(onnx_artifact).manifest.files.values()
    assert Artifact(onnx_artifact).weight_bytes < sum(sizes) < sum(file.size for file in files)


def test_it_runs_from_a_read_only_mount(onnx_artifact):
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -o bind,ro "$0" "$0" && "$@"', onnx_artifact]
    if not shutil.which("unshare") or subprocess.run([*mounted, "test", "!", "-w", onnx_artifact]).returncode:
        pytest.skip("this machine allows no mount namespaces")
    command = [*mounted, sys.executable, "-m", "lmkiln", "run", onnx_artifact, "Hi", "--max-tokens", "2"]
    assert "probes pass" in subprocess.run(command, capture_output=True, check=True).stderr.decode()


def test_an_artifact_of_the_first_release_still_runs_and_is_still_checked(tmp_path):
    artifact = shutil.copytree(ROOT / "tests/data/format_v1/early", tmp_path / "artifact")
    with lmkiln.load(artifact) as engine:
        assert engine.generate(["Hello"], max_tokens=6, temperature=0)[0].token_ids == [250, 250, 250, 250, 250, 250]
    [path] = artifact.glob("weights/*")
    flip_bit(path, path.stat().st_size // 2)
    with pytest.raises(lmkiln.CheckError, match=f"{path.name} does not match its checksum"):
        lmkiln.load(artifact)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"format_version": 99}, "format version 99"),
        ({"format": "other"}, "not an lmkiln artifact"),
        ({"plans": "none"}, "damaged"),
        ({"files": {"../secret": {"size": 1, "sha256": ""}}}, "outside the artifact"),
        ({"files": {"/secret": {"size": 1, "sha256": ""}}}, "/secret, which lies outside"),
    ],
)
def test_a_manifest_that_cannot_be_trusted(artifact, changes, expected):
    models.edit_json(artifact / "manifest.json", **changes)
    with pytest.raises(lmkiln.Error, match=expected):
        lmkiln.load(artifact)
