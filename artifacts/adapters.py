"""Reads a LoRA adapter as PEFT saves it. Its tensors stay memory-mapped, and keep transformers' names."""

import logging
import math
import re
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lmkiln.artifacts.serde import read_json
from lmkiln.errors import UsageError

log = logging.getLogger(__name__)

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in order of preference

_USED = {
    *("peft_type", "task_type", "base_model_name_or_path", "init_lora_weights", "target_parameters"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
}
# These say which tensors there are, which the tensors say too, or they matter only in training.
_PASSED_OVER = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("use_dora", "lora_bias", "ensure_weight_tying", "fan_in_fan_out", "lora_dropout", "inference_mode", "revision"),
    *("peft_version", "auto_mapping", "runtime_config", "megatron_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_REFUSED = {
    *("trainable_token_indices", "layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora"),
    *("arrow_config", "kasa_config", "monteclora_config", "velora_config"),
}
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # initialisations
_EXPERT_PARAMETERS = ("gate_up_proj", "down_proj")  # in their module's order
_LORA_TENSOR = re.compile(r"(.+)\.lora_(A|B|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")


@dataclass(frozen=True)
class LowRank:
    """One weight's update, `scale * b @ a`. For fused experts, each factor begins with an axis of experts."""

    a: Tensor  # [rank, inputs]. An embedding's inputs are its tokens
    b: Tensor  # [outputs, rank]
    scale: float
    bias: Tensor | None = None  # [outputs], which is scaled too
    magnitude: Tensor | None = None  # [outputs]: DoRA's length for each output's weights, once they are updated
    is_embedding: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weight that it fits."""
        shape = (*self.b.shape[:-1], self.a.shape[-1])
        return shape[::-1] if self.is_embedding else shape

    def applied_to(self, weight: Tensor) -> Tensor:
        """The updated weight, in float32."""
        merged = weight.to(torch.float32, copy=True)
        by_output = merged.T if self.is_embedding else merged
        add_product = by_output.addmm_ if merged.ndim == 2 else by_output.baddbmm_
        add_product(self.b.float(), self.a.float(), alpha=self.scale)
        if self.magnitude is not None:
            by_output *= (self.magnitude / by_output.norm(dim=1))[:, None]
        return merged


@dataclass(frozen=True)
class Adapter:
    """A LoRA's changes to its base model, by the names of that model's parameters."""

    base_model: str  # as its config names it, if it does
    updates: dict[str, LowRank]
    replacements: dict[str, Tensor]  # from `modules_to_save` and `bias`, and saved embeddings. Updates come after

    @property
    def rank(self) -> int:
        return max(update.b.shape[-1] for update in self.updates.values())

    @classmethod
    def read(cls, folder: Path) -> "Adapter":
        config, path = _Config(folder / CONFIG_FILE), weight_file(folder)
        factors, replacements = defaultdict[str, dict[str, Tensor]](dict), {}
        for stored, tensor in _read_tensors(path).items():
            name = stored.removeprefix("base_model.model.")
            if match := _LORA_TENSOR.fullmatch(name):
                factors[match[1]][match[2]] = tensor
            elif ".original_module." not in name:  # which is the base model's own
                replacements[re.sub(r"\.(base_layer|modules_to_save)(?=\.)", "", name)] = tensor
        if not factors:
            raise UsageError(f"{path} holds no LoRA weights.")
        updates = dict(_update(config, path, module, parts) for module, parts in factors.items())
        return cls(str(config.values.get("base_model_name_or_path", "")), updates, replacements)


def weight_file(folder: Path) -> Path:
    for path in (folder / name for name in WEIGHT_FILES):
        if path.exists() or path.is_symlink():
            return path
    raise UsageError(f"{folder} has neither {' nor '.join(WEIGHT_FILES)}.")


class _Config:
    """`adapter_config.json`. Construction refuses whatever is more than a sum of low-rank products."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = values = {key: value for key, value in read_json(path).items() if value is not None}
        for key, implemented in (("peft_type", "LORA"), ("task_type", "CAUSAL_LM")):
            if values.get(key, implemented) != implemented:
                raise UsageError(f"{path} sets {key} to {values[key]}, and lmkiln takes only {implemented}.")
        if (start := values.get("init_lora_weights", True)) not in _KEEP_THE_BASE:
            raise UsageError(
                f"{path} sets init_lora_weights to {start}, so the adapter was trained over altered base weights. "
                "Save it with PEFT's path_initial_model_for_weight_conversion, or merge it in PEFT."
            )
        given = {key for key, value in values.items() if value}
        if refused := sorted(given & _REFUSED):
            raise UsageError(f"{path} sets {refused[0]}, which lmkiln does not implement.")
        if unknown := sorted(given - _USED - _PASSED_OVER):
            log.warning("%s sets %s, which lmkiln does not know, and leaves out.", path, ", ".join(unknown))

    def rank_and_scale(self, target: str) -> tuple[int, float]:
        rank, alpha = self._number("r", "rank_pattern", target), self._number("lora_alpha", "alpha_pattern", target)
        if type(rank) is not int or rank < 1:
            raise UsageError(f"{self.path} gives {target} the rank {rank}, which must be a positive integer.")
        return rank, alpha / (math.sqrt(rank) if self._typed("use_rslora", bool) else rank)

    def targeted_parameters(self, module: str) -> list[str]:
        endings = tuple(f".{target}" for target in self._typed("target_parameters", list))
        own = _EXPERT_PARAMETERS if module.endswith(".experts") else ("weight",)
        return [name for name in (f"{module}.{each}" for each in own) if f".{name}".endswith(endings)]

    def _number(self, key: str, patterns: str, target: str) -> float:
        """The value of the first pattern that matches the end of the name, or else the key's, which defaults to 8."""
        try:
            found = [x for end, x in self._typed(patterns, dict).items() if re.match(rf"(.*\.)?({end})$", target)]
        except re.error as error:
            raise UsageError(f"{self.path} has a key in {patterns} that is no regular expression: {error}.") from error
        value: float = found[0] if found else self.values.get(key, 8)
        if type(value) not in (int, float) or not math.isfinite(value):
            raise UsageError(f"{self.path} sets {patterns if found else key} to {value!r}, which is no number.")
        return value

    def _typed(self, key: str, kind: type) -> Any:
        if not isinstance(value := self.values.get(key, kind()), kind):
            raise UsageError(f"{self.path} sets {key} to {value!r}, but it must be a {kind.__name__}.")
        return value


def _update(config: _Config, path: Path, wrapped: str, parts: dict[str, Tensor]) -> tuple[str, LowRank]:
    """A parameter's name and its update. PEFT wraps a module once for each parameter, the first innermost."""
    module, depth = wrapped.replace(".base_layer", ""), wrapped.count(".base_layer")
    parameters = config.targeted_parameters(module)
    if depth >= max(len(parameters), 1):
        raise UsageError(f"{path} updates a parameter of {module} that {CONFIG_FILE} does not target.")
    name = parameters[-1 - depth] if parameters else f"{module}.weight"
    rank, scale = config.rank_and_scale(name if parameters else module)

    is_embedding = "embedding_A" in parts
    a, b = (parts.get(f"embedding_{factor}" if is_embedding else factor) for factor in "AB")
    if a is None or b is None:
        raise UsageError(f"{path} holds only one of lora_A and lora_B for {module}.")
    fused = not name.endswith(".weight")
    if (a.ndim, b.ndim) != (2, 2) or len(a) != b.shape[1] or (len(a) % rank if fused else len(a) != rank):
        raise UsageError(
            f"{path} holds factors of {list(a.shape)} and {list(b.shape)} for {module}, but its rank is {rank}."
        )
    bias, magnitude = parts.get("B.bias"), parts.get("magnitude_vector")
    if any(vector is not None and vector.shape != b.shape[:1] for vector in (bias, magnitude)):
        raise UsageError(f"{path} holds a bias or a magnitude for {module} that does not fit its {len(b)} outputs.")
    if fused:  # A's rows go by expert, and B's columns by rank
        a, b = a.unflatten(0, (-1, rank)), b.unflatten(1, (rank, -1)).movedim(-1, 0)
    return name, LowRank(a, b, scale, bias, magnitude, is_embedding)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        pickled = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {str(name): tensor.detach() for name, tensor in pickled.items()}
    except Exception as error:  # a damaged pickle can fail in any way
        raise UsageError(f"{path} is cut short or damaged, or holds objects other than tensors.") from error
