"""Picks the plan that fits this machine, loads it and checks it."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from lmkiln.artifacts.images import VISION_FILE
from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.plans import PLAN_FILE, PREVIOUS_STATES, SAMPLER_FILE, PlanKey
from lmkiln.artifacts.probes import PROBES_FILE, decode_probes
from lmkiln.artifacts.programs.sampler import SamplerProgram
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.text import TEXT_FILE, TOKENIZER_FILE, TextConfig
from lmkiln.errors import UsageError
from lmkiln.plugins.cuda.architectures import ARCHITECTURES
from lmkiln.plugins.distributed.torchrun import take_own_gpu, torchrun_env
from lmkiln.plugins.host_memory import free_memory
from lmkiln.runtime.adapters import ServedAdapters
from lmkiln.runtime.core.loop import Loop
from lmkiln.runtime.core.speculation.model import ModelProposer
from lmkiln.runtime.core.speculation.ngram import NgramProposer
from lmkiln.runtime.core.speculation.policy import Policy
from lmkiln.runtime.core.speculation.speculator import Speculator
from lmkiln.runtime.distributed.executor import DistributedExecutor
from lmkiln.runtime.distributed.worker import run_worker
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.probes import probe_sampler, replay_probes
from lmkiln.runtime.registry import KINDS, open_executor, unsupported_reason
from lmkiln.runtime.sampling.base import Sampler
from lmkiln.runtime.sampling.kernel_sampler import KernelSampler
from lmkiln.runtime.sampling.torch_sampler import TorchSampler
from lmkiln.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lmkiln.runtime.multimodal.loader import Vision

log = logging.getLogger(__name__)

# A CPU is bound by arithmetic well before this many rows, so a larger step gains little, and all must wait for it.
_CPU_PREFILL_TOKENS = 128


@dataclass(frozen=True)
class LoadedModel:
    """A plan that has passed its probes, with the tokenizer and vision parts that requests need."""

    executor: Executor
    sampler: Sampler
    text: TextConfig
    tokenizer: Tokenizer | None
    vision: "Vision | None" = None
    adapters: tuple[str, ...] = ()  # their names, by slot
    speculate: str = "off"

    def new_loop(self) -> Loop:
        features = self.vision.features if self.vision else None
        device = self.executor.device.type
        on_cpu = device == "cpu" and self.executor.key.target == "onnx"  # an NPU's tensors are on the host too
        prefill_tokens = self.executor.limits.prefill_tokens or (_CPU_PREFILL_TOKENS if on_cpu else None)
        return Loop(self.executor, self.sampler, device == "cuda", features, prefill_tokens, self._speculator())

    def _speculator(self) -> Speculator | None:
        executor = self.executor
        if self.speculate == "off" or executor.key.target == "ascend":
            return None
        proposer = ModelProposer(executor, self.sampler.vocabulary) if executor.drafter else NgramProposer()
        return Speculator(proposer, Policy() if self.speculate == "auto" else None, executor.plan.max_sequences)

    def close(self) -> None:
        self.executor.close()
        if self.vision:
            self.vision.close()


def load_model(
    folder: Path,
    target: str = "auto",
    tp: int | None = None,
    kv_bits: int | None = None,
    limits: Limits | None = None,
    image_hosts: Sequence[str] = (),
    adapters: Mapping[str, Path] | None = None,
    speculate: str = "off",
) -> LoadedModel:
    """Loads the best plan and replays its probes.

    Under torchrun it returns on rank 0 alone; the others become workers.
    """
    take_own_gpu()
    env = torchrun_env(tp)
    if env and tp is None and all(plan.key.tp != env.size for plan in Artifact(folder).manifest.plans):
        log.warning("%s has no plan for %d ranks, so each of torchrun's runs it alone.", folder, env.size)
        env = None
    if env and env.rank > 0:
        run_worker(env, folder)
    artifact = Artifact(folder)
    artifact.check_sizes()
    if artifact.manifest.source.random_weights:
        log.warning("%s has random weights: it is for timing and sizing, and its output means nothing.", folder)
    entry = _choose_plan(artifact, target, env.size if env else tp, kv_bits)
    _require_host_memory(artifact, entry.key)
    files, adapters = PlanFiles(artifact, entry), adapters or {}
    served = ServedAdapters(adapters, files)
    limits = replace(limits or Limits(), adapters=len(adapters), drafts=_needs_draft(files, speculate))
    manifest, key = artifact.manifest, entry.key
    noise = manifest.perplexity.warnings() if manifest.perplexity else []
    for warning in filter(None, [*noise, manifest.act_warning(key.act_bits), manifest.kv_warning(key.kv_bits)]):
        log.warning("%s", warning)
    text, tokenizer = read_text_parts(artifact)
    probes = decode_probes(artifact.read(PROBES_FILE), entry.key.kv_bits)
    try:
        with contextlib.ExitStack() as on_failure:
            # First, because the KV cache takes its share of the memory that is left.
            if vision := _open_vision(artifact, entry, tokenizer, image_hosts, limits):
                on_failure.callback(vision.close)
            executor = _open(artifact, entry, limits)
            on_failure.callback(executor.close)
            deviation = replay_probes(executor, probes, entry.probe_tolerance)
            served.install(executor, probes)
            if vision:
                vision.check(executor, entry)
            sampler = _open_sampler(executor, tokenizer)
            executor.after_probes()
            on_failure.pop_all()
    except torch.OutOfMemoryError as error:
        size = f"{artifact.weight_bytes / 1e9:.1f} GB"
        raise UsageError(f"The GPU has too little free memory for {folder}, whose weights take {size}.") from error
    if (executor.limits.prefill_tokens or 0) > (most := executor.plan.max_tokens):
        log.warning("--max-prefill-token-num is lowered to %d, the plan's largest step.", most)
    errors = f"worst error {deviation.worst:.2g}, limit {entry.probe_tolerance.worst:.2g}"
    log.info("Loaded %s on %s. Its probes pass (%s).", entry.key, executor.session.place, errors)
    return LoadedModel(executor, sampler, text, tokenizer, vision, tuple(adapters), speculate)


def read_text_parts(artifact: Artifact) -> tuple[TextConfig, Tokenizer | None]:
    text = artifact.record(TextConfig, TEXT_FILE)
    return text, Tokenizer(artifact.read(TOKENIZER_FILE), text) if TOKENIZER_FILE in artifact.manifest.files else None


def _needs_draft(files: PlanFiles, speculate: str) -> bool:
    """Refuses a way to speculate that the plan lacks."""
    draft = replace(files, draft=True)
    held = None if not draft.holds(PLAN_FILE) else "mtp" if PREVIOUS_STATES in draft.plan.inputs else "draft"
    if files.key.target == "ascend" and speculate not in ("auto", "off"):
        raise UsageError(
            f"The ascend target has no --speculate {speculate}: it runs each draft as a prompt of its own."
        )
    if speculate in ("draft", "mtp") and speculate != held:
        source = "`compile --draft MODEL`" if speculate == "draft" else "a checkpoint that holds an MTP layer"
        raise UsageError(f"The plan {files.key} cannot --speculate {speculate}, which takes {source}.")
    return held is not None and speculate in ("auto", held)


def _require_host_memory(artifact: Artifact, key: PlanKey) -> None:
    """Refuses a plan that would not fit. ONNX Runtime copies the weights, and the OOM killer gives no message."""
    least = artifact.weight_bytes // key.tp // (1 if key.dtype == "float32" else 2)
    if key.target == "onnx" and least > (free := free_memory()):
        raise UsageError(
            f"This machine has too little free memory for {artifact.folder}: {free / 1e9:.1f} GB, and the weights "
            f"take at least {least / 1e9:.1f} GB."
        )


def _open(artifact: Artifact, entry: PlanEntry, limits: Limits) -> Executor:
    if entry.key.tp > 1:
        return DistributedExecutor(artifact, entry, limits)
    return open_executor(artifact, entry, limits, group=None)


def _open_sampler(executor: Executor, tokenizer: Tokenizer | None) -> Sampler:
    """The plan's own kernels, once they have passed a probe, or torch's ops if it has none."""
    files, width = executor.session.files, executor.artifact.manifest.dimensions.vocabulary
    known = min(width, tokenizer.size) if tokenizer else width
    if not files.holds(SAMPLER_FILE):
        return TorchSampler(known)
    program = files.record(SamplerProgram, SAMPLER_FILE)
    sampler = KernelSampler(program, files.read, known, width, executor.plan.max_sequences)
    probe_sampler(sampler, executor)
    return sampler


def _open_vision(
    artifact: Artifact, entry: PlanEntry, tokenizer: Tokenizer | None, hosts: Sequence[str], limits: Limits
) -> "Vision | None":
    if VISION_FILE in artifact.manifest.files:
        from lmkiln.runtime.multimodal.loader import load_vision  # text models do without Pillow

        return load_vision(artifact, entry, tokenizer, hosts, limits)
    for flag, value in {
        "--image-host": hosts or None,
        "--max-tiles": limits.tiles,
        "--max-pixels": limits.pixels,
    }.items():
        if value is not None:
            raise UsageError(f"{flag} has no effect: this model takes no images.")
    return None


def _choose_plan(artifact: Artifact, target: str, tp: int | None, kv_bits: int | None) -> PlanEntry:
    plans = artifact.manifest.plans
    wanted = {"target": None if target == "auto" else target, "tp": tp, "kv_bits": kv_bits}
    wanted = {name: value for name, value in wanted.items() if value is not None}
    matching = [plan for plan in plans if all(getattr(plan.key, name) == value for name, value in wanted.items())]
    if not matching:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in wanted.items())
        held, adding = ", ".join(str(plan.key) for plan in plans), f"lmkiln compile {artifact.folder} {flags}"
        raise UsageError(f"{artifact.folder} has no plan for {flags}. It has: {held}. `{adding}` adds plans.")

    obstacles: dict[PlanKey, str] = {}
    for entry in sorted(matching, key=_preference):
        if (reason := unsupported_reason(entry)) is None:
            if passed_over := {key: reason for key, reason in obstacles.items() if key.target != entry.key.target}:
                log.warning("Using %s, because %s.", entry.key, _explain(passed_over))
            return entry
        obstacles[entry.key] = reason.rstrip(".")
    remedy = f"Put that right (see `lmkiln doctor`), or add plans for this machine: `lmkiln compile {artifact.folder}`."
    raise UsageError(f"No plan of {artifact.folder} fits this machine. {_explain(obstacles)}. {remedy}")


def _explain(obstacles: dict[PlanKey, str]) -> str:
    """Why no plan runs here. Each reason is given once, since an artifact may have dozens of plans."""
    clauses = []
    for reason in dict.fromkeys(obstacles.values()):
        first, *others = (key for key in obstacles if obstacles[key] == reason)
        clauses.append(f"{first}{f' and {len(others)} more' if others else ''} cannot run: {reason}")
    return "; ".join(clauses)


def _preference(entry: PlanEntry) -> tuple[int, ...]:
    key = entry.key
    rank = [*KINDS, key.kind].index(key.kind)
    return rank, key.tp, -key.kv_bits, -(ARCHITECTURES[key.arch].number if key.arch in ARCHITECTURES else 0)
