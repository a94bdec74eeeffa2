"""Parses a checkpoint's `quantization_config` into an importer for each linear."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lmkiln.artifacts.formats.activations import UNROUNDED
from lmkiln.artifacts.formats.fp8 import BLOCK, Fp8Block
from lmkiln.artifacts.formats.fp8_channel import Fp8Channel
from lmkiln.compiler.frontend.checkpoint.importers import (
    AwqImporter,
    Fp8BlockImporter,
    Fp8ChannelImporter,
    GptqImporter,
    Importer,
    Int8Importer,
    PackedInt4Importer,
)
from lmkiln.compiler.frontend.fields import Fields
from lmkiln.compiler.ir.ops.linear import Linear
from lmkiln.errors import UsageError

log = logging.getLogger(__name__)

Rule = tuple[str, Importer | None]  # a pattern for the start of a module's name, and its format; None for float

_FLOAT_HEAD: Rule = (r"(.*\.)?(lm_head|output)$", None)
_ANY = ""
_DYNAMIC_ACTIVATIONS = "The checkpoint's activation scales go unused: lmkiln scales each token by its own peak."


@dataclass(frozen=True)
class QuantConfig:
    """A checkpoint's quantisation method, and which importer reads each module."""

    method: str
    rules: tuple[Rule, ...]  # the first that matches holds

    def __str__(self) -> str:
        """Such as "gptq (W4A16, groups of 128, act-order)"."""
        return f"{self.method} ({'; '.join(dict.fromkeys(map(str, self.importers)))})"

    @property
    def importers(self) -> list[Importer]:
        return [importer for _, importer in self.rules if importer is not None]

    def importer_of(self, module: str) -> Importer | None:
        return next((importer for pattern, importer in self.rules if re.match(pattern, module)), None)


def parse_quant_config(settings: Fields) -> QuantConfig:
    method = str(settings.values.get("quant_method", "an unnamed method")).lower().replace("_tensors", "-tensors")
    if method not in _METHODS:
        raise UsageError(f"The checkpoint is quantised with {method}. lmkiln imports: {', '.join(_METHODS)}.")
    rules = tuple(_METHODS[method](settings))
    for pattern, _ in rules:
        try:
            re.compile(pattern)
        except re.error as error:
            raise UsageError(f"{settings.file} names layers by the invalid pattern {pattern!r}: {error}.") from error
    return QuantConfig(method, rules)


def _awq(settings: Fields) -> Iterator[Rule]:
    renamed = {"w_bit": "bits", "q_group_size": "group_size"}  # AutoAWQ's own names
    settings = _lowered(Fields({renamed.get(k, k): value for k, value in settings.values.items()}, settings.file))
    settings.require_default("bits", 4)
    for key in ("version", "format"):
        settings.require_default(key, "gemm")
    if settings.values.get("backend") == "llm-awq":
        raise settings.unimplemented("backend")
    yield from ((f".*{re.escape(part)}", None) for part in settings.strings("modules_to_not_convert"))
    yield _FLOAT_HEAD
    yield _ANY, AwqImporter(_group_size(settings, 128), symmetric=not settings.flag("zero_point", True))


def _gptq(settings: Fields) -> Iterator[Rule]:
    for pattern in (overrides := settings.within("dynamic")).values:
        if pattern.startswith("-:"):
            yield pattern.removeprefix("-:"), None
        else:
            changed = Fields(settings.values | overrides.section(pattern), settings.file)
            yield pattern.removeprefix("+:"), _gptq_importer(changed)
    if not settings.flag("lm_head"):
        yield _FLOAT_HEAD
    if steps := settings.values.get("modules_in_block_to_quantize"):
        if not isinstance(steps, list):
            raise settings.unimplemented("modules_in_block_to_quantize")
        names = [name for step in steps for name in (step if isinstance(step, list) else [step])]
        yield rf"(?!.*({'|'.join(re.escape(str(name)) for name in names)})$).*\.layers\.", None
    yield _ANY, _gptq_importer(settings)


def _gptq_importer(settings: Fields) -> GptqImporter:
    settings = _lowered(settings)
    settings.require_default("bits", 4)
    settings.require_default("pack_dtype", "int32")
    settings.require_default("is_marlin_format", False)
    key = "checkpoint_format" if "checkpoint_format" in settings.values else "format"
    settings.require_default(key, "gptq", "gptq_v2")
    group_size = _group_size(settings, -1)
    return GptqImporter(
        group_size,
        symmetric=settings.flag("sym", True),
        act_order=group_size is not None and settings.flag("desc_act") and not settings.flag("static_groups"),
        version=2 if settings.values.get(key) == "gptq_v2" else 1,
        borrows="gptqmodel" in str(settings.section("meta").get("quantizer")).lower(),
    )


def _smooth_quant(settings: Fields) -> Iterator[Rule]:
    settings.require_default("quant_dtype", "int8")
    yield _FLOAT_HEAD
    yield _ANY, Int8Importer("scale")


def _fp8(settings: Fields) -> Iterator[Rule]:
    settings.require_default("fmt", "e4m3")
    if settings.values.get("activation_scheme") == "static":
        log.warning(_DYNAMIC_ACTIVATIONS)
    for key in ("modules_to_not_convert", "ignored_layers"):
        yield from ((f".*{re.escape(part)}", None) for part in settings.strings(key))
    yield _FLOAT_HEAD
    if "weight_block_size" in settings.values:
        yield (
            _ANY,
            Fp8BlockImporter("weight_scale_inv", Linear(Fp8Block(), "fp8"), _block(settings, "weight_block_size")),
        )
    else:  # one scale for each tensor, under Mistral's name or AutoFP8's
        for marker in ("weight_scale_inv", "weight_scale"):
            yield _ANY, Fp8ChannelImporter(marker, Linear(Fp8Channel(), "fp8"))


def _block(settings: Fields, key: str) -> tuple[int, int]:
    outputs, inputs = map(int, settings.numbers(key, 2, least=1))
    if inputs % BLOCK:
        raise UsageError(f"The checkpoint has FP8 blocks of {inputs} inputs, and lmkiln needs multiples of {BLOCK}.")
    return outputs, inputs


def _compressed_tensors(settings: Fields) -> Iterator[Rule]:
    def pattern(name: str) -> str:
        return _ANY if name == "Linear" else name[3:] if name.startswith("re:") else f"{re.escape(name)}$"

    for key in ("kv_cache_scheme", "transform_config"):
        settings.require_default(key, {})
    settings.within("sparsity_config").require_default("format", "dense")
    groups = settings.within("config_groups")
    if not groups.values:
        raise UsageError(f"{settings.file} lacks config_groups, which say how the checkpoint is quantised.")
    rules = []
    for name in groups.values:
        group = Fields({"format": settings.values.get("format")} | groups.section(name), settings.file)
        if "Embedding" in group.strings("targets"):
            raise group.unimplemented("targets")
        importer = _compressed_importer(group)
        rules += [(pattern(target), importer) for target in group.strings("targets")]
    yield from ((pattern(name), None) for name in settings.strings("ignore"))
    yield from sorted(rules, key=lambda rule: rule[0] == _ANY)  # a name outranks a class


def _compressed_importer(group: Fields) -> Importer:
    weights, inputs = group.within("weights"), group.within("input_activations")
    kind = f"W{_precision(weights)}A{_precision(inputs)}"
    if kind not in _COMPRESSED_KINDS:
        raise UsageError(
            f"The checkpoint is compressed-tensors {kind}. lmkiln imports: {', '.join(_COMPRESSED_KINDS)}."
        )
    group.require_default("output_activations", {})
    per_token = inputs.values.get("dynamic") is True and inputs.values.get("strategy") != "tensor"
    if inputs.values and not (per_token and inputs.flag("symmetric", True)):
        log.warning(_DYNAMIC_ACTIVATIONS)
    return _COMPRESSED_KINDS[kind](group, weights)


def _compressed_int4(group: Fields, weights: Fields) -> Importer:
    group.require_default("format", "pack-quantized", "mixed-precision")
    weights.require_default("strategy", "group", "channel")
    act_order = weights.values.get("actorder") in (True, "group", "dynamic")
    return PackedInt4Importer(_group_size(weights, -1), weights.flag("symmetric", True), act_order)


def _compressed_int8(group: Fields, weights: Fields) -> Importer:
    group.require_default("format", "int-quantized", "naive-quantized", "mixed-precision")
    weights.require_default("strategy", "channel", "tensor")
    weights.require_default("symmetric", True)
    group.within("input_activations").require_default("strategy", "token", "tensor")
    return Int8Importer("weight_scale")


def _compressed_fp8(group: Fields, weights: Fields) -> Importer:
    group.require_default("format", "float-quantized", "naive-quantized", "mixed-precision")
    weights.require_default("strategy", "block", "channel", "tensor")
    weights.require_default("symmetric", True)
    activations = "fp8" if group.section("input_activations") else UNROUNDED
    if weights.values.get("strategy") != "block":
        return Fp8ChannelImporter("weight_scale", Linear(Fp8Channel(), activations))
    return Fp8BlockImporter("weight_scale", Linear(Fp8Block(), activations), _block(weights, "block_structure"))


def _precision(arguments: Fields) -> str:
    if not arguments.values:
        return "16"
    bits = arguments.count("num_bits", 8)
    return str(bits) if arguments.values.get("type", "int") == "int" else f"(FP{bits})"


def _group_size(settings: Fields, default: int) -> int | None:
    return None if settings.values.get("group_size", default) == -1 else settings.count("group_size", default)


def _lowered(settings: Fields) -> Fields:
    return Fields({k: v.lower() if isinstance(v, str) else v for k, v in settings.values.items()}, settings.file)


_METHODS: dict[str, Callable[[Fields], Iterator[Rule]]] = {
    "awq": _awq,
    "gptq": _gptq,
    "smooth_quant": _smooth_quant,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
}


_COMPRESSED_KINDS: dict[str, Callable[[Fields, Fields], Importer]] = {
    "W4A16": _compressed_int4,
    "W8A8": _compressed_int8,
    "W(FP8)A(FP8)": _compressed_fp8,
    "W(FP8)A16": _compressed_fp8,
}
