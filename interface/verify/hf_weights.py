"""A checkpoint's weights in float32, for transformers to run.

transformers runs packed weights only in other packages' kernels, so they are unpacked here. This is a second, plain
reading of each layout. It takes only the settings from the importers, so that a fault in either shows.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lmkiln.artifacts.weight_names import decoder_name
from lmkiln.compiler.frontend.checkpoint.importers import (
    Fp8BlockImporter,
    GroupedImporter,
    Importer,
    Mxfp4Importer,
    Nvfp4Importer,
)
from lmkiln.compiler.frontend.checkpoint.loader import StoredCheckpoint
from lmkiln.compiler.frontend.checkpoint.packings import AwqPacking, GptqPacking, SignedBytes
from lmkiln.compiler.frontend.models.vision.internvl_names import MAKERS, TRANSFORMERS

Weights = dict[str, Callable[[], Tensor]]  # by name, each read when it is called

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # that hold a word's outputs 0 to 7


def float_weights(checkpoint: StoredCheckpoint, device: torch.device) -> Weights:
    def read(name: str) -> Tensor:
        return checkpoint.tensors.peek(name).to(device)

    def unpack(module: str, importer: Importer) -> Tensor:
        names = (name for name in checkpoint.tensors.within(module) if name.startswith(f"{module}."))
        return _unpacked(importer, {name.rpartition(".")[2]: read(name) for name in names})

    def unpack_fused(name: str) -> Tensor:
        count = len(checkpoint.tensors.peek(name))
        modules = list(map(checkpoint.unfuse(name, count).format, range(count)))
        return torch.stack([unpack(each, importer) for each in modules if (importer := checkpoint.importer_of(each))])

    def unpack_mxfp4(name: str) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        return convert_moe_packed_tensors(read(f"{name}_blocks"), read(f"{name}_scales"), dtype=torch.float32)

    weights: Weights = {}
    for name in (names := checkpoint.tensors.names):
        module, _, part = name.rpartition(".")
        if part != "bias" and (importer := checkpoint.importer_of(module)):
            weights[f"{module}.weight"] = functools.partial(unpack, module, importer)
        elif name.endswith("_proj_blocks"):
            fused = name.removesuffix("_blocks")
            weights[fused] = functools.partial(unpack_mxfp4, fused)
        elif f"{name}_scale_inv" in names or f"{name}_scale" in names:  # 8-bit experts in one tensor
            weights[name] = functools.partial(unpack_fused, name)
        else:
            weights[name] = functools.partial(read, name)
    return weights


def nested_decoder(weights: Weights) -> Weights:
    """The decoder's weights, as a multimodal checkpoint names them."""
    return {f"language_model.{name}": load for name, load in weights.items() if decoder_name(name)}


def tower_weights(weights: Weights) -> Weights:
    return {name: load for name, load in weights.items() if not decoder_name(name)}


def from_makers_layout(tower: Weights, layers: int) -> Weights:
    """InternVL's tower in transformers' layout, which has Q, K and V apart."""

    def share(load: Callable[[], Tensor], index: int, count: int) -> Tensor:
        return load().chunk(count)[index]

    tower = dict(tower)
    for (role, [stored]), layer, suffix in itertools.product(MAKERS.items(), range(layers), ("", ".weight", ".bias")):
        if load := tower.pop(stored.format(layer) + suffix, None):
            for index, name in enumerate(parts := TRANSFORMERS[role]):
                tower[name.format(layer) + suffix] = functools.partial(share, load, index, len(parts))
    return tower


def _unpacked(importer: Importer, parts: dict[str, Tensor]) -> Tensor:
    """The weight [outputs, inputs] that a linear's stored tensors stand for."""
    if isinstance(importer, GroupedImporter):
        codes, scales, zeros = _integer_parts(importer, parts)
        consecutive = importer.consecutive_groups(len(codes)).to(codes.device)
        groups, outputs = parts.get("g_idx", parts.get("weight_g_idx", consecutive)).long(), scales.shape[1]
        zero = zeros if isinstance(zeros, int) else zeros[:, :outputs].index_select(0, groups)
        return scales.float().contiguous().index_select(0, groups).mul_(codes[:, :outputs] - zero).T
    if isinstance(importer, Mxfp4Importer):
        return _scaled_e2m1(parts[importer.marker], 2 ** (parts[importer.scales].float() - 127))
    if isinstance(importer, Nvfp4Importer):
        scales = parts["weight_scale"].float()
        if "weight_scale_2" in parts:
            return _scaled_e2m1(parts["weight"], scales * parts["weight_scale_2"])
        return _scaled_e2m1(parts["weight_packed"], scales / parts["weight_global_scale"])
    weight, scales = parts["weight"].float(), parts[importer.marker].float()
    if not isinstance(importer, Fp8BlockImporter):
        return weight * scales.view(-1, 1)
    spread = scales.repeat_interleave(importer.block[0], 0).repeat_interleave(importer.block[1], 1)
    return weight * spread[: weight.shape[0], : weight.shape[1]]


def _integer_parts(importer: GroupedImporter, parts: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor | int]:
    """Codes [inputs, outputs], and scales and zero points [groups, outputs]."""
    bits = importer.format.bits
    middle = 1 << bits - 1
    match importer.packing:
        case AwqPacking():
            zeros = _fields(parts["qzeros"], 1, bits, _AWQ_NIBBLES) if "qzeros" in parts else middle
            return _fields(parts["qweight"], 1, bits, _AWQ_NIBBLES), parts["scales"], zeros
        case GptqPacking(version=version, borrows=borrows):
            less = int(version == 1)  # v1 stores each zero less one, taken from the whole word or from its own bits
            words, ones = parts["qzeros"], sum(less << shift for shift in range(0, 32, bits))
            zeros = _fields(words + ones, 1, bits) if borrows else (_fields(words, 1, bits) + less) % (1 << bits)
            return _fields(parts["qweight"], 0, bits), parts["scales"], zeros
        case SignedBytes():
            zeros = 0 if importer.symmetric else parts["weight_zero_point"].T
            return parts["weight"].T.short(), parts["weight_scale"].T, zeros
    zeros = middle if importer.symmetric else _fields(parts["weight_zero_point"].T, 1, bits)
    return _fields(parts["weight_packed"].T.contiguous(), 0, bits), parts["weight_scale"].T, zeros


def _fields(words: Tensor, axis: int, bits: int, order: Sequence[int] = ()) -> Tensor:
    """Each integer of a matrix as its unsigned fields of that many bits, along that axis."""
    places = order or range(8 * words.itemsize // bits)
    fields = [(words >> bits * place).short() & (1 << bits) - 1 for place in places]
    return torch.stack(fields, axis + 1).flatten(axis, axis + 1)


def _scaled_e2m1(packed: Tensor, scales: Tensor) -> Tensor:
    """4-bit floats of a sign, two bits of exponent and one of mantissa, times their groups' scales."""
    codes = _fields(packed.flatten(1), 1, 4)
    sign, exponent, mantissa = codes >> 3, codes >> 1 & 3, codes & 1
    quarters = (1 - 2 * sign) * (2 * exponent.sign() + mantissa << exponent.clamp(min=1))
    return (quarters.unflatten(1, (scales.shape[1], -1)) * (scales[..., None] / 4)).flatten(1)
