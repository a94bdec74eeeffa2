"""Whatever befalls a compile, or an addition of plans, the output is the earlier artifact or the new one, whole."""

import ast
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.fixture
def outcomes(checkpoint, onnx_artifact, tmp_path):
    def run(mishap, *prefix):
        command = [
            *prefix,
            sys.executable,
            "-m",
            "tests.support.mishaps",
            mishap,
            checkpoint(),
            onnx_artifact,
            tmp_path,
        ]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TOKENIZERS_PARALLELISM": "false"}
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        print(result.stdout)
        return ast.literal_eval(result.stdout)

    return run


@pytest.fixture
def on_a_small_disk(tmp_path):
    """What to put before a command, for `tmp_path` to be a file system of its own."""
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=8m x "$0" && "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("this machine allows no mount namespaces")
    return prefix


def test_twenty_kills_at_random_moments(outcomes):
    seen = outcomes("kills")
    assert (sum(seen.values()), seen["earlier"] > 0) == (20, True)


def test_two_compiles_at_once(outcomes):
    assert outcomes("races")["one refused"] > 0


def test_a_disk_that_fills(outcomes, on_a_small_disk):
    assert outcomes("full_disks", *on_a_small_disk).keys() == {"refused", "new"}


def test_a_mount_point_is_refused_before_the_work(checkpoint, tmp_path, on_a_small_disk):
    command = [*on_a_small_disk, sys.executable, "-m", "lmkiln", "compile", checkpoint(), "-o", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n"), "is a mount point" in result.stderr) == (2, 1, True)
