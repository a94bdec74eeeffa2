"""Turns PEFT's adapters into the factors that a plan's pools hold, and checks that the plan applies them rightly."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from lmkiln.artifacts.adapter_slots import ADAPTER_PROBES_FILE, BASIS_FILE, MAX_ADAPTERS, Basis, probe_factors
from lmkiln.artifacts.adapters import Adapter, LowRank
from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.plans import A_FACTORS, B_FACTORS, DTYPES, AdapterSite
from lmkiln.artifacts.probes import Probe, decode_probes
from lmkiln.artifacts.weight_names import plain_name
from lmkiln.errors import UsageError
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.probes import replay_adapter_probes

_TO_MERGE = "To run it, merge it with `lmkiln compile --adapter`."


@dataclass(frozen=True)
class _Named:
    name: str
    updates: dict[str, LowRank]  # by module, as a text model names it


class ServedAdapters:
    """Some adapters for one plan. Construction refuses any that it cannot apply, before the weights are loaded."""

    def __init__(self, folders: Mapping[str, Path], files: PlanFiles) -> None:
        self._files, self._sites, self._rank = files, files.plan.adapter_sites, files.key.lora_rank
        if folders and not self._rank:
            raise UsageError(
                f"The plan {files.key} has no room for adapters. `lmkiln compile {files.artifact.folder} "
                f"--target {files.key.target} --lora-rank 16` makes room for those up to that rank."
            )
        if len(folders) > MAX_ADAPTERS:
            raise UsageError(f"A model takes {MAX_ADAPTERS} adapters at most, not {len(folders)}.")
        self._adapters = [self._checked(name, Adapter.read(folder)) for name, folder in folders.items()]

    def install(self, executor: Executor, probes: list[Probe]) -> None:
        """Replays the probe adapter from the last slot, and then gives each adapter its own."""
        if not self._adapters:
            return
        last, dtype = len(self._adapters) - 1, DTYPES[self._files.key.dtype]
        pools = {
            name + end: shape for name, site in self._sites.items() for end, shape in site.shapes(self._rank).items()
        }
        executor.hold_adapter(last, {pool: probe_factors(pool, shape).to(dtype) for pool, shape in pools.items()})
        [adapted] = decode_probes(self._files.read(ADAPTER_PROBES_FILE), self._files.key.kv_bits)
        replay_adapter_probes(executor, probes[0], adapted, last, self._files.entry.probe_tolerance)

        bases = safetensors.torch.load(self._files.artifact.read(BASIS_FILE))
        for slot, adapter in enumerate(self._adapters):
            factors: dict[str, Tensor] = {}
            for name, site in self._sites.items():
                basis = Basis(*(bases[f"{name}.{field}"] for field in Basis._fields))
                factors |= {name + end: x.to(dtype) for end, x in self._factors(adapter, site, basis)}
            if not all(x.isfinite().all() for x in factors.values()):
                raise UsageError(
                    f"The adapter {adapter.name} holds NaN, or values too large for {self._files.key.dtype}."
                )
            executor.hold_adapter(slot, factors)

    def _factors(self, adapter: _Named, site: AdapterSite, basis: Basis) -> Iterator[tuple[str, Tensor]]:
        """In the stored weight's basis. A module that the adapter leaves alone has zeros, as does any spare rank."""
        a, b = (torch.zeros(shape) for shape in site.shapes(self._rank).values())
        for module, own_a, own_b in zip(
            site.modules, a.split(self._rank), b.split([*site.modules.values()]), strict=True
        ):
            if update := adapter.updates.get(module):
                own_a[: len(update.a)], own_b[:, : len(update.a)] = update.a, update.b.float() * update.scale
        yield A_FACTORS, a[:, basis.columns] * basis.column_scales
        yield B_FACTORS, b[basis.rows] * basis.row_scales[:, None]

    def _checked(self, name: str, adapter: Adapter) -> _Named:
        origin = f"The adapter {name}"
        shapes = {
            module: (outputs, site.inputs) for site in self._sites.values() for module, outputs in site.modules.items()
        }
        if replaced := next(iter(adapter.replacements), None):
            raise UsageError(
                f"{origin} replaces {replaced}, and a served one may only add low-rank updates. {_TO_MERGE}"
            )
        updates = {plain_name(given).removesuffix(".weight"): update for given, update in adapter.updates.items()}
        for module, update in updates.items():
            if module not in shapes:
                raise UsageError(
                    f"{origin} changes {module}, which is no attention or MLP linear of this model's layers. If it was "
                    f"trained on this model: {_TO_MERGE[0].lower()}{_TO_MERGE[1:]}"
                )
            if update.shape != shapes[module]:
                raise UsageError(
                    f"{origin} is for a {module} of {list(update.shape)}, but this model's is {list(shapes[module])}. "
                    "Was it trained on another?"
                )
            if update.magnitude is not None or update.bias is not None:
                option = "lora_bias" if update.magnitude is None else "use_dora"
                raise UsageError(f"{origin} sets {option}, which a served one cannot. {_TO_MERGE}")
        if (rank := adapter.rank) > self._rank:
            raise UsageError(
                f"{origin} has a rank of {rank}, over the plan's {self._rank}. Compile with --lora-rank {rank}."
            )
        return _Named(name, updates)
