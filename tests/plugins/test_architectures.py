"""Every architecture's kernels build with no GPU."""

import re

import pytest
import torch

from lmkiln.artifacts.formats import FORMATS
from lmkiln.artifacts.formats.base import Float
from lmkiln.artifacts.formats.fp8 import Fp8Block
from lmkiln.artifacts.formats.int4 import Int4
from lmkiln.artifacts.formats.int8 import Int8
from lmkiln.artifacts.recurrent import DeltaNetSpec
from lmkiln.plugins.cuda import architectures, driver, nvrtc
from lmkiln.plugins.cuda.architectures import ARCHITECTURES, Gpu
from lmkiln.plugins.cuda.codegen import KernelSet
from lmkiln.plugins.ops import elementwise, sampling
from lmkiln.plugins.ops.adapters import LowRankShape, low_rank_update
from lmkiln.plugins.ops.attention import attention
from lmkiln.plugins.ops.experts import ExpertsShape, RouterShape, experts, route
from lmkiln.plugins.ops.gemm import choose_config, gemm
from lmkiln.plugins.ops.gemm_configs import GemmShape
from lmkiln.plugins.ops.recurrent import delta_net
from tests.plugins.kernels.test_attention import spec_of


def kernel_formats(architecture):
    """Each weight format with each type of activations that it multiplies on that card."""
    pairs = [(format, kind) for format in FORMATS.values() for kind in format.activations]
    return [(format, kind) for format, kind in pairs if kind != "fp8" or architecture.has_fp8]


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_no_kernel_is_empty_and_none_on_the_decode_path_spills(architecture):
    kernels = KernelSet(architecture, "bfloat16" if architecture.has_bfloat16 else "float16")
    elementwise.rms_norm(kernels, 4096, 1e-5, add=True)
    sampling.sampler(kernels, max_rows=256)
    low_rank_update(kernels, LowRankShape((4096, 1024, 1024), 14336, 16))
    attention(kernels, spec_of(32, 8, 128, normalised=True))
    attention(kernels, spec_of(32, 8, 128, normalised=True, window=4096, kv_bits=4))
    if architecture.is_volta:  # prefill may spill, and there it takes a minute to build for heads of that size
        kernels.sources = {name: text for name, text in kernels.sources.items() if "prefill" not in name}
        attention(kernels, spec_of(4, 1, 16, normalised=True, window=4096, kv_bits=4))
    # The limits at which a warp holds the most: the ends of the few-row kernels, and the largest output tiles.
    for shape, limits in [
        (GemmShape(4096, 14336, Int4(128)), (1, 16, 64)),
        (GemmShape(4096, 4096, Int4(32)), (32,) if architecture.has_wgmma else ()),
        (GemmShape(28672, 4096, Int4(128), gate="silu"), (8, 16, None)),
        (GemmShape(28672, 4096, Int8(), "int8", gate="silu"), (16, None)),
        (GemmShape(28672, 4096, Int4(128), "int8", gate="silu"), () if architecture.is_volta else (None,)),
        (GemmShape(28672, 4096, Fp8Block(), "fp8" if architecture.has_fp8 else "float", gate="silu"), (16, 64, None)),
    ]:
        for limit in limits:
            gemm(kernels, shape, {limit: choose_config(architecture, shape, limit)})
    kernels.build()
    for name, source in kernels.sources.items():
        log = nvrtc.compile_source(source, architecture.compiler_target).log
        assert int(re.search(r"Used (\d+) registers", log)[1]) > 12, name
        assert "Performance Loss" not in log, name
        assert " 0 bytes spill stores" in log or name.startswith("attention_prefill"), name


@pytest.mark.parametrize(
    ("arch", "dtype", "format", "outputs", "limit"),
    [
        ("sm_70", "float16", "nvfp4", 6144, 1),
        ("sm_80", "bfloat16", "int8_g128", 6144, 16),
        ("sm_80", "float16", "mxfp4", 6144, 1),
        ("sm_90", "bfloat16", "nvfp4", 4096, 1),  # two blocks to an SM, so half the registers
        ("sm_90", "bfloat16", "nvfp4", 6144, 64),
    ],
)
def test_fp4_and_8_bit_groups_build_and_do_not_spill(arch, dtype, format, outputs, limit):
    architecture, shape = ARCHITECTURES[arch], GemmShape(outputs, 4096, FORMATS[format])
    gemm(kernels := KernelSet(architecture, dtype), shape, {limit: choose_config(architecture, shape, limit)})
    [source] = kernels.sources.values()
    log = nvrtc.compile_source(source, architecture.compiler_target).log
    assert " 0 bytes spill stores" in log
    assert "Performance Loss" not in log


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_the_other_row_kernels_build(architecture):
    kernels = KernelSet(architecture, "float16")
    elementwise.gather(kernels, 4096)
    elementwise.gather_shard(kernels, 4096, 1000)
    elementwise.splice(kernels, 4096, stride=16384, start=4096, adds=True)
    elementwise.glu(kernels, 4096, "gelu_tanh")
    elementwise.scale_add(kernels, 4096, 0.5, add=True)
    elementwise.permute(kernels, 4096, 4096)
    elementwise.concat(kernels, [4096])
    assert [cubin[:4] for cubin in kernels.build().values()] == [b"\x7fELF"] * 7


@pytest.mark.parametrize(("arch", "format"), [("sm_70", Int4(64)), ("sm_75", Float()), ("sm_90", Int4(128))], ids=str)
def test_a_mixtures_kernels_build_and_do_not_spill(arch, format):
    kernels = KernelSet(ARCHITECTURES[arch], "float16")
    route(kernels, RouterShape(2048, 160, 8, "sigmoid", True, 2.5, False, True, 8, 4, False))
    linears = GemmShape(1536, 2048, format, gate="silu"), GemmShape(2048, 768, format)
    experts(kernels, ExpertsShape(128, 8, *linears), (1, None))
    for name, source in kernels.sources.items():
        assert " 0 bytes spill stores" in nvrtc.compile_source(source, kernels.architecture.compiler_target).log, name


@pytest.mark.parametrize("arch", ["sm_75", "sm_90"])
def test_the_recurrent_kernels_do_not_spill(arch):
    kernels = KernelSet(ARCHITECTURES[arch], "float16")
    delta_net(kernels, DeltaNetSpec(16, 48, 128, 128, 4, 1e-6), 5120)
    for name, source in kernels.sources.items():
        if name.startswith(("causal_conv", "delta")):
            log = nvrtc.compile_source(source, kernels.architecture.compiler_target).log
            assert " 0 bytes spill stores" in log, name


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_any_shape_fits_the_shared_memory_and_the_instructions(architecture):
    kernels = KernelSet(architecture, "float16")
    shapes = [
        GemmShape(n, k, *pair)
        for n in (16, 960, 4096, 59136)
        for k in (128, 29568)
        for pair in kernel_formats(architecture)
        if pair[0].bits < 16  # cuBLAS multiplies the others
    ]
    heads = [spec_of(group, 1, size) for group in (1, 16, 71) for size in (16, 128, 256, 512)]
    mixtures = [
        experts(kernels, ExpertsShape(count, top_k, GemmShape(2 * i, h, *pair, gate="silu"), GemmShape(h, i, *pair)))
        for count, top_k, h, i in ((1, 1, 128, 32), (8, 2, 6144, 16384), (128, 8, 2048, 768), (512, 10, 2880, 704))
        for pair in kernel_formats(architecture)
    ]
    for routine in [
        *mixtures,
        *(gemm(kernels, shape) for shape in shapes),
        *(attention(kernels, shape) for shape in heads),
        *(delta_net(kernels, DeltaNetSpec(16, heads, 128, 128, 4, 1e-6), 8192) for heads in (16, 128)),
    ]:
        launches = [launch for variant in routine.variants for launch in variant.launches]
        assert all(launch.shared_bytes <= architecture.shared_bytes and launch.threads <= 1024 for launch in launches)
    int8_heights = {int(n) for source in kernels.sources.values() for n in re.findall(r"m64n(\d+)k32\.s32", source)}
    assert int8_heights <= {8, 24, *range(16, 257, 16)}  # as the PTX manual lists them


@pytest.mark.parametrize(
    ("number", "shared_kib", "expected"),
    [
        (61, 48, []),
        (70, 96, ["sm_70"]),
        (80, 163, ["sm_80"]),
        (89, 99, ["sm_86", "sm_89"]),
        (90, 227, ["sm_90"]),
        (121, 99, ["sm_120"]),
    ],
)
def test_a_card_takes_only_kernels_that_it_can_run(number, shared_kib, expected):
    gpu = Gpu("card", number, 1024 * shared_kib)
    assert [name for name, architecture in ARCHITECTURES.items() if gpu.runs(architecture)] == expected


@pytest.mark.parametrize(
    ("number", "torch_code", "cuda", "nvrtc_version", "expected"),
    [
        (70, ["sm_75", "sm_90", "compute_120"], (13, 0), "12.9", r"no code for card \(sm_70\). Install torch's cu126"),
        (120, ["sm_70", "sm_90"], (13, 0), "12.9", "Install torch's cu130"),
        (89, ["sm_86"], (12, 4), "13.0", "NVRTC 13.0 built its kernels, and this driver is for CUDA 12.4"),
        (None, ["sm_86"], (12, 4), "12.9", "needs a CUDA 13.0 driver, and this one is for 12.4"),
        (None, ["sm_86"], None, "12.9", "none is visible"),
        (89, ["sm_86"], (12, 4), "12.9", "^None$"),
        (100, ["compute_90"], (13, 0), "13.0", "^None$"),
    ],
)
def test_a_driver_or_torch_that_does_not_fit_is_named(monkeypatch, number, torch_code, cuda, nvrtc_version, expected):
    monkeypatch.setattr(architectures, "local_gpu", lambda: number and Gpu("card", number, 2**18))
    monkeypatch.setattr(architectures, "driver_version", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: torch_code)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert re.search(expected, str(architectures.gpu_unsupported_reason(f"sm_{number}", nvrtc=nvrtc_version)))


@pytest.mark.parametrize(("cuda", "attributes"), [((12, 2), 0), ((12, 3), 1), ((13, 0), 1)])
def test_dependent_launch_waits_for_a_driver_whose_graphs_have_it(monkeypatch, cuda, attributes):
    monkeypatch.setattr(architectures, "driver_version", lambda: cuda)
    routine = elementwise.gather(KernelSet(ARCHITECTURES["sm_90"], "float16"), 4096)
    assert driver._configuration(routine.variants[0].launches[0]).numAttrs == attributes
