"""Huawei's wheels, which are downloaded and read, but never installed."""

import dataclasses
import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Wheel:
    requirement: str
    python: str
    sha256: str  # the tests run code from it

    def fetch(self, cache):
        path = cache / f"{self.sha256}.whl"
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                pick = ["--only-binary=:all:", f"--python-version={self.python}", "--platform=manylinux_2_28_x86_64"]
                download = ["pip", "download", "--quiet", "--no-deps", *pick, "--dest", folder, self.requirement]
                subprocess.run([sys.executable, "-m", *download], check=True)
                [fetched] = Path(folder).iterdir()
                assert hashlib.sha256(fetched.read_bytes()).hexdigest() == self.sha256
                fetched.replace(path)
        return path


TORCH_NPU = Wheel("torch-npu==2.13.0", "3.11", "0deb809cf447d3fce636ccfdc9c9f874950f1fe76f18f4aaab31e2d345f7dac0")
MINDSPORE = Wheel("mindspore-ascend==1.2.1", "3.7", "6eb8eae0f0b8c25ddc5205b1fbc16530543b13b586189687fd6a6ed3eed60d37")
