"""Where a test's kernels run."""

import dataclasses

import pytest
import torch

from lmkiln.plugins.cuda import architectures
from tests.support import emulator


@dataclasses.dataclass(frozen=True)
class Card:
    kind: str  # "gpu"; "ptx", an older architecture's kernels on this GPU; or "emulated"
    arch: str | None = None

    def __str__(self):
        return "-".join(filter(None, [self.kind, self.arch]))

    def param(self, *others):
        marks = [] if self.kind == "emulated" else [pytest.mark.gpu]
        return pytest.param(self, *others, marks=marks, id="-".join(map(str, [self, *others])))

    def enter(self, monkeypatch):
        """Returns the architecture to build for, and the device of the tensors."""
        if self.kind == "emulated":
            if not emulator.AVAILABLE:
                pytest.skip("the emulator needs g++ on x86-64")
            emulator.install(monkeypatch, self.arch)
            return architectures.ARCHITECTURES[self.arch], torch.device("cpu")
        local = architectures.local_architecture()
        if self.kind == "gpu":
            return local, torch.device("cuda")
        older = architectures.ARCHITECTURES[self.arch]
        if older.number >= local.number or older.shared_bytes > local.shared_bytes:
            pytest.skip(f"{self.arch} is not older than this GPU")
        monkeypatch.setattr(architectures.Architecture, "compiler_target", f"compute_{older.number}")
        monkeypatch.setattr(architectures.Gpu, "runs", lambda gpu, architecture: True)
        return older, torch.device("cuda")


GPU = Card("gpu")
OLDER = [Card("ptx", "sm_75"), Card("ptx", "sm_86"), Card("ptx", "sm_70")]
EMULATED_HOPPER = Card("emulated", "sm_90")
EMULATED_AMPERE = Card("emulated", "sm_86")
EMULATED_VOLTA = Card("emulated", "sm_70")
