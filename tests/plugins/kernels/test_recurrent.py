import itertools

import pytest
import torch

from lmkiln.artifacts.formats import LAYOUTS
from lmkiln.artifacts.recurrent import DeltaNetSpec
from lmkiln.compiler.ir import ops
from lmkiln.plugins.ops.recurrent import delta_net, gates_gemm
from tests.plugins.kernels.bench import everywhere, on_gpu, reference


def check_delta_net(bench, spec, hidden, steps, repeated=False):
    """Each step lists its sequences' (earlier, new) token counts. Every other one leaves its slot as a snapshot."""
    op, run = ops.DeltaNet(spec), bench.load(delta_net(bench.kernels, spec, hidden))
    channels, heads = sum(spec.widths), spec.value_heads
    ba = bench.random(2 * heads, hidden, scale=hidden**-0.5)
    [(layout, _)] = gates_gemm(spec, hidden).layouts.values()
    rates = torch.linspace(-8, -1, heads, device=bench.device), bench.random(heads).float()
    weights = bench.random(channels, spec.taps, scale=0.5), *rates, 1 + bench.random(spec.value_dim, scale=0.3)
    for step in steps:
        order = torch.randperm(2 * len(step)).view(-1, 2).tolist()
        slots = bench.integers([(read, (read, other)[index % 2]) for index, (read, other) in enumerate(order)])
        conv = bench.random(2 * len(step), *spec.conv_state.shape)
        delta = bench.random(2 * len(step), *spec.delta_state.shape).float()
        left_by_others = [read for (read, _), (earlier, _) in zip(order, step, strict=True) if not earlier]
        conv[left_by_others] = delta[left_by_others] = torch.nan
        positions = bench.integers([at for earlier, new in step for at in range(earlier, earlier + new)])
        paging = positions, bench.integers([0, *itertools.accumulate(new for _, new in step)]), slots
        x, qkvz = bench.random(len(positions), hidden), bench.random(len(positions), channels + spec.widths[2])
        if repeated:
            qkvz[:] = qkvz[0].clone()

        exact = conv.to(torch.float32, copy=True), delta.clone()
        [expected] = reference(op, x, ba, qkvz, *exact, *paging, *weights)
        [actual] = run(x, LAYOUTS[layout](bench.dtype, ba).contiguous(), qkvz, conv, delta, *paging, *weights)
        assert torch.equal(conv.float().nan_to_num(9), exact[0].nan_to_num(9))
        written = slots[:, 1].long()
        # By whole matrices, since an element's error is a product of two heavy tails. One lost element would show.
        strayed = torch.linalg.matrix_norm(delta[written] - exact[1][written])
        assert (strayed < bench.tolerance / 4 * torch.linalg.matrix_norm(exact[1][written])).all()
        exact[1][written] = delta[written]
        assert torch.equal(delta.nan_to_num(9), exact[1].nan_to_num(9)), "it wrote to another slot"
        # A new sequence's first output is a multiple of q . k, whose rounding the norm magnifies where that is small.
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors[positions > 0].sum() <= bench.tolerance / 2 * len(errors)
        assert (errors < bench.tolerance * torch.where(positions > 0, 1, 10)).all()


AWKWARD = {"grouped": DeltaNetSpec(2, 6, 16, 32, 4, 1e-6), "odd widths": DeltaNetSpec(1, 1, 80, 48, 2, 1e-6)}


@everywhere
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_shapes(bench, name):
    decode = [[(7, 1)], [(0, 1), (64, 1), (3, 1)]]
    mixed = [[(0, 2)], [(5, 1), (9, 2), (0, 33), (40, 64), (0, 1), (2, 17)]]
    check_delta_net(bench, AWKWARD[name], 136, decode + mixed)


@everywhere
def test_one_token_over_and_over(bench):
    """Equal keys are the worst case of a chunk's triangular system."""
    check_delta_net(bench, AWKWARD["grouped"], 64, [[(3, 100)]], repeated=True)


@on_gpu
@pytest.mark.parametrize("heads", [(16, 48), (4, 8)], ids=["27b", "35b at tp 4"])
def test_real_sizes(bench, heads):
    decode = [[(37 * i % 700, 1) for i in range(1, batch + 1)] for batch in (1, 5, 64, 130)]
    mixed = [[(0, 2048)], [(200, 1)] * 40 + [(3000, 300), (511, 1), (0, 129)], [(9, 3)] * 20]
    check_delta_net(bench, DeltaNetSpec(*heads, 128, 128, 4, 1e-6), 5120, decode + mixed)
