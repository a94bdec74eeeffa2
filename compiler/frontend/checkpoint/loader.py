"""Where a model's weights come from: a checkpoint's files, or a seeded generator."""

import itertools
import math
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from lmkiln.artifacts.formats.base import Part
from lmkiln.compiler.frontend.checkpoint.importers import Importer, Int4Importer
from lmkiln.compiler.frontend.checkpoint.linears import LazyLinear, int4_linear
from lmkiln.compiler.frontend.checkpoint.quant_config import QuantConfig, Rule
from lmkiln.compiler.frontend.checkpoint.tensors import Lazy, StoredTensors, as_a_linears
from lmkiln.compiler.ir.ops.linear import Linear
from lmkiln.errors import UsageError

# As compressed-tensors, AutoFP8 and ModelOpt name them.
_KV_SCALE = re.compile(r"\.self_attn\.((q|k|v|kv)_(scale|zero_point)|[kv]_proj\.[kv]_(scale|bias))$")


class Checkpoint(Protocol):
    def take(self, name: str, shape: tuple[int, ...]) -> Lazy:
        """Claims a float tensor without reading it."""

    def linear(self, module: str, outputs: int, inputs: int) -> LazyLinear:
        """Claims a linear's weight, float or quantised, but not its bias."""

    def is_quantised(self, module: str) -> bool: ...

    def holds(self, module: str) -> bool: ...

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        """That of a stored tensor, if there is one of that name."""

    def unfuse(self, module: str, count: int, transposed: bool = False) -> str:
        """For a module that holds that many experts: the module of each, with {} for its number."""

    def discard(self, module: str) -> None:
        """Lets a module go unused, if it is there."""

    def holds_other_than(self, name: str, original: str) -> bool:
        """Whether `name` is stored and differs from `original`. A mere copy counts as claimed."""

    def require_all_taken(self) -> None: ...


class StoredCheckpoint:
    """A checkpoint on disk.

    Its tensors decide which linears are quantised, since tools leave some in float unlisted.
    """

    def __init__(
        self, folder: Path, quant_config: QuantConfig | None, rename: Callable[[str], str | None] = str
    ) -> None:
        """`rename` changes each stored name, for a checkpoint that holds the decoder under a prefix, or drops it."""
        # transformers saves even a text-only Qwen3.5 under the prefix that it has beside a tower.
        self.tensors = StoredTensors(folder, lambda name: (rename(name) or "").replace(".language_model.", "."))
        self._quant_config = quant_config
        markers = tuple(f".{importer.marker}" for importer in quant_config.importers) if quant_config else ()
        if quant_config and not any(as_a_linears(name).endswith(markers) for name in self.tensors.names):
            raise UsageError(f"The checkpoint is said to be quantised with {quant_config}, but holds no such weights.")
        if not quant_config and any(name.endswith((".qweight", ".weight_packed")) for name in self.tensors.names):
            raise UsageError("The checkpoint holds quantised weights, but config.json has no quantization_config.")

    def take(self, name: str, shape: tuple[int, ...]) -> Lazy:
        return self.tensors.take(name, shape)

    def linear(self, module: str, outputs: int, inputs: int) -> LazyLinear:
        if (rule := self._rule_of(module)) is None or rule.importer is None:
            return _float_linear(self, module, outputs, inputs)
        self.tensors.discard_if_zero(f"{module}.bias")  # older AutoGPTQ gives every linear one
        try:
            return rule.importer.read(self.tensors, module, outputs, inputs)
        except UsageError as error:
            if self._quant_config and len(set(self._quant_config.importers)) > 1:
                raise UsageError(f"{error} That is by the rule {rule.name}, which holds for {module}.") from error
            raise

    def is_quantised(self, module: str) -> bool:
        return self.importer_of(module) is not None

    def holds(self, module: str) -> bool:
        return bool(self.tensors.within(module))

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return tuple(stored.shape) if (stored := self.tensors.get(name)) else None

    def unfuse(self, module: str, count: int, transposed: bool = False) -> str:
        return self.tensors.unfuse(module, count, transposed)

    def discard(self, module: str) -> None:
        for name in self.tensors.within(module):
            self.tensors.discard(name)

    def holds_other_than(self, name: str, original: str) -> bool:
        self.tensors.discard(name)
        return name in self.tensors.names and not torch.equal(self.tensors.peek(name), self.tensors.peek(original))

    def require_all_taken(self) -> None:
        for name in filter(_KV_SCALE.search, self.tensors.names):
            self.tensors.discard(name)
            self.tensors.warn_once(
                "The checkpoint's KV scales go unused: lmkiln's cache is 16-bit, or with --kv-bits scales each token."
            )
        self.tensors.require_all_taken()

    def importer_of(self, module: str) -> Importer | None:
        """What reads that module, or None if it is stored in float."""
        rule = self._rule_of(module)
        return rule.importer if rule else None

    def _rule_of(self, module: str) -> Rule | None:
        """The first rule whose tensors the module has, among those that match it and then among the rest."""
        config = self._quant_config
        rules = itertools.chain(config.rules_for(module), config.rules) if config else ()
        return next((x for x in rules if x.importer and f"{module}.{x.importer.marker}" in self.tensors.names), None)


class RandomCheckpoint:
    """Seeded random weights for any config, scaled so that activations stay near one."""

    def __init__(self, dtype: torch.dtype, device: torch.device, quant_config: QuantConfig | None = None) -> None:
        self._dtype = dtype
        self._device = device
        self._quant_config = quant_config

    def take(self, name: str, shape: tuple[int, ...]) -> Lazy:
        is_gain = name.endswith(("weight", "scale", "scalar"))
        mean, deviation = (0.0, math.prod(shape[1:]) ** -0.5) if shape[1:] else (float(is_gain), 0.1)
        return self._draw(
            name, shape, self._dtype, lambda x, generator: x.normal_(mean, deviation, generator=generator)
        )

    def linear(self, module: str, outputs: int, inputs: int) -> LazyLinear:
        importer = self._quant_config.importer_of(module) if self._quant_config else None
        if importer is None:
            return _float_linear(self, module, outputs, inputs)
        if isinstance(importer, Int4Importer):
            return self._int4(module, outputs, inputs, importer)
        weight, format = self.take(f"{module}.weight", (outputs, inputs)), importer.op.format

        def part(index: int, blank: Part) -> Lazy:
            return weight.then(lambda x: format.quantise(x.float())[index], *blank)

        blanks = format.parts(outputs, inputs)
        return LazyLinear(importer.op, {name: part(index, blanks[name]) for index, name in enumerate(blanks)})

    def is_quantised(self, module: str) -> bool:
        return self._quant_config is not None and self._quant_config.importer_of(module) is not None

    def holds(self, module: str) -> bool:
        return True

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return None

    def unfuse(self, module: str, count: int, transposed: bool = False) -> str:
        return f"{module}.{{}}.fused"

    def discard(self, module: str) -> None:
        """It holds only what is taken."""

    def holds_other_than(self, name: str, original: str) -> bool:
        return False

    def require_all_taken(self) -> None:
        """It holds only what is taken."""

    def _int4(self, module: str, outputs: int, inputs: int, importer: Int4Importer) -> LazyLinear:
        groups, grid = importer.consecutive_groups(inputs), (outputs, importer.group_count(inputs))
        if importer.act_order:  # the order comes from a linear's input, so siblings share it
            groups = groups[torch.randperm(inputs, generator=_generator(module.rpartition(".")[0], groups.device))]
        codes = self._integers(f"{module}.codes", (outputs, inputs // 2), torch.uint8, 0, 256)
        zeros = self._integers(f"{module}.zeros", grid, torch.uint8, 7, 9)  # around the codes' mean
        return int4_linear(module, codes, self._scales(module, grid, torch.float16, 16, inputs), zeros, groups)

    def _scales(self, module: str, shape: tuple[int, ...], dtype: torch.dtype, levels: int, inputs: int) -> Lazy:
        mean = (12 / inputs) ** 0.5 / levels  # even codes deviate by levels / sqrt(12)
        return self._draw(
            f"{module}.scales", shape, dtype, lambda x, generator: x.uniform_(0.8, 1.2, generator=generator) * mean
        )

    def _integers(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, low: int, high: int) -> Lazy:
        def load() -> Tensor:
            generator = _generator(name, self._device)
            return torch.randint(low, high, shape, generator=generator, dtype=dtype, device=self._device)

        return Lazy(shape, dtype, load)

    def _draw(
        self, name: str, shape: tuple[int, ...], dtype: torch.dtype, fill: Callable[[Tensor, torch.Generator], Tensor]
    ) -> Lazy:
        device = self._device
        return Lazy(shape, dtype, lambda: fill(torch.empty(shape, device=device), _generator(name, device)).to(dtype))


def _generator(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def _float_linear(checkpoint: Checkpoint, module: str, outputs: int, inputs: int) -> LazyLinear:
    return LazyLinear(Linear(), {"weight": checkpoint.take(f"{module}.weight", (outputs, inputs))})
