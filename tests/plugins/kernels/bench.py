"""Runs a routine on outputs poisoned with NaN, and holds it to its op's reference."""

import pytest
import torch

from lmkiln.artifacts.plans import DTYPES
from lmkiln.artifacts.programs.cuda import COUNTER_BYTES, ROWS
from lmkiln.plugins.cuda import driver
from lmkiln.plugins.cuda.codegen import KernelSet
from lmkiln.plugins.cuda.launcher import Launcher
from tests.support.devices import EMULATED_AMPERE, EMULATED_HOPPER, EMULATED_VOLTA, GPU, OLDER

# Per element, as a share of its row's RMS plus its own size: a few roundings of the dtype.
TOLERANCE = {"float16": 4e-3, "bfloat16": 3e-2}
GUARD_ROWS = 3

ON_GPU = [
    GPU.param("float16"),
    GPU.param("bfloat16"),
    *(card.param("bfloat16" if card.arch == "sm_86" else "float16") for card in OLDER),
]
EMULATED = [EMULATED_HOPPER.param("float16"), EMULATED_AMPERE.param("bfloat16"), EMULATED_VOLTA.param("float16")]
everywhere = pytest.mark.parametrize(("card", "dtype"), [*ON_GPU, *EMULATED])
on_gpu = pytest.mark.parametrize(("card", "dtype"), ON_GPU)


class Bench:
    def __init__(self, card, dtype, monkeypatch):
        architecture, self.device = card.enter(monkeypatch)
        self.kernels, self.dtype, self.tolerance = KernelSet(architecture, dtype), DTYPES[dtype], TOLERANCE[dtype]
        torch.manual_seed(0)

    def random(self, *shape, scale=1.0):
        return (scale * torch.randn(shape)).to(self.device, self.dtype)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def load(self, routine):
        launcher = Launcher(routine, self.kernels.build().__getitem__)
        workspace = torch.full(
            [max(routine.workspace_bytes, COUNTER_BYTES)], 0xFF, dtype=torch.uint8, device=self.device
        )
        workspace[:COUNTER_BYTES] = 0

        def run(*inputs):
            sizes = launcher.sizes([x.shape for x in inputs])
            count = sizes[ROWS]
            outputs = [self.random(count + GUARD_ROWS, width, scale=torch.nan) for width in routine.outputs.values()]
            addresses = [x.data_ptr() for x in (*inputs, *outputs)]
            launcher.run(addresses, sizes, workspace.data_ptr(), driver.current_stream())
            assert all(output[count:].isnan().all() for output in outputs), "it wrote past its last row"
            assert not workspace[:COUNTER_BYTES].any(), "it left its counters set"
            return [output[:count] for output in outputs]

        return run

    def assert_close(self, actual, expected):
        for mine, theirs in zip(actual, expected, strict=True):
            allowed = self.tolerance * (theirs.square().mean(-1, keepdim=True).sqrt() + theirs.abs())
            excess = ((mine.float() - theirs).abs() / allowed).nan_to_num(torch.inf)
            assert excess.max() <= 1, f"wrong at {(excess > 1).nonzero()[:4].tolist()} of {list(mine.shape)}"


def reference(op, *inputs):
    return op.reference(*(x.float() if x.is_floating_point() else x for x in inputs))
