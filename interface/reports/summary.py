"""An artifact described, for people and for programs."""

import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import Any

from lmkiln.artifacts.images import VISION_FILE, VisionConfig
from lmkiln.artifacts.manifest import STARVED_BELOW, PlanEntry, Quality
from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.plans import MIXTURES
from lmkiln.artifacts.reader import Artifact
from lmkiln.reports.footprint import Footprint, footprints

_MOST_NAMES = 6
_SHARING = {"split": "each expert is split among the ranks", "dealt": "whole experts are dealt out among the ranks"}


def as_json(artifact: Artifact) -> dict[str, Any]:
    manifest = artifact.manifest
    plans = [
        {
            "key": str(plan.key),
            **dataclasses.asdict(plan.key),
            "ops": plan.ops,
            "ranks": [dataclasses.asdict(rank) for rank in footprints(artifact, plan)],
            "experts": expert_sharing(artifact, plan),
            "probe_tolerance": dataclasses.asdict(plan.probe_tolerance),
            "built_with": plan.built_with,
            "requires": plan.requires,
        }
        for plan in manifest.plans
    ]
    return {**dataclasses.asdict(manifest), "plans": plans, "weight_bytes": artifact.weight_bytes}


def as_text(artifact: Artifact, with_ops: bool) -> str:
    manifest, rows = artifact.manifest, [("Artifact", str(artifact.folder)), *facts(artifact)]
    if manifest.quality:
        rows += [("Quality", _describe(manifest.quality, "the float model")), ("", manifest.quality.verdict.meaning)]
    if manifest.act_quality:
        rows.append(("Act 8", _describe(manifest.act_quality, "16-bit activations")))
    rows += [(f"KV {bits}", _describe(quality, "a 16-bit cache")) for bits, quality in manifest.kv_quality.items()]
    for plan in manifest.plans:
        rows.append(("Plan", str(plan.key)))
        if with_ops:
            rows += [("", _SHARING[share]) for share in expert_sharing(artifact, plan)]
            rows += [("", line) for line in _memory_lines(footprints(artifact, plan))]
            rows.append(("", ", ".join(f"{count} {name}" for name, count in plan.ops.items())))
    return "\n".join(f"{label:<9}{text}" for label, text in rows)


def facts(artifact: Artifact) -> list[tuple[str, str]]:
    manifest = artifact.manifest
    source, dimensions = manifest.source, manifest.dimensions
    name = f"{source.name}@{source.revision}" if source.revision else source.name
    size = sum(file.size for file in manifest.files.values())
    rows = [
        ("Model", name + (" (RANDOM WEIGHTS: for timing and sizing only)" if source.random_weights else "")),
        ("Shape", f"{source.family}, {dimensions.parameters / 1e6:,.1f}M parameters, context {dimensions.context}"),
        ("Weights", manifest.describe_weights()),
        ("Size", f"{megabytes(size)}, of which weights {megabytes(artifact.weight_bytes)}"),
    ]
    if adapter := manifest.settings.get("adapter"):
        rows.append(("Adapter", "@".join(filter(None, (adapter["name"], adapter["revision"]))) + ", merged"))
    if draft := manifest.settings.get("draft"):
        rows.append(("Draft", draft))
    if kept := manifest.settings.get("kept_in_float"):
        others = len(kept) - _MOST_NAMES
        rows.append(("In float", ", ".join(kept[:_MOST_NAMES]) + (f" and {others} more" if others > 0 else "")))
    if overrides := manifest.settings.get("hf_overrides"):
        rows.append(("Config", f"overridden with {json.dumps(overrides)}"))
    rows += [("Checked", str(check)) for check in (*manifest.comparisons, manifest.perplexity) if check]
    if stacks := [linear for linear in manifest.linears if linear.name.endswith(".experts.down")]:
        starved, experts = sum(each.starved for each in stacks), sum(each.experts for each in stacks)
        remedy = ", and were calibrated on other experts' too" if starved else ""
        rows.append(("Experts", f"{starved:,} of {experts:,} were sent fewer than {STARVED_BELOW} tokens{remedy}"))
    if VISION_FILE in manifest.files:
        rows.append(("Images", _describe_images(artifact.record(VisionConfig, VISION_FILE))))
    return rows


def expert_sharing(artifact: Artifact, plan: PlanEntry) -> list[str]:
    """How the plan's ranks share the routed experts: `split`, `dealt`, or both where layers differ."""
    if MIXTURES not in plan.requires:
        return []
    mixtures = PlanFiles(artifact, plan).plan.mixtures
    return sorted({each.share for name, each in mixtures.items() if each.share and name.endswith(".experts")})


def _describe(quality: Quality, reference: str) -> str:
    agreement, tokens = f"top-1 agreement {quality.top1_agreement:.1%}", f"{quality.tokens:,} held-out tokens"
    return f"KL {quality.kl:.3f} from {reference}, {agreement}, on {tokens}: {quality.verdict.word}"


def _describe_images(config: VisionConfig) -> str:
    if (tiling := config.tiling).is_native:
        return f"at their own resolution, with a token for each square of {tiling.size} pixels"
    tiles = f"up to {tiling.max_tiles} tiles of {tiling.size} pixels{' and a thumbnail' if tiling.thumbnail else ''}"
    return f"{tiles}, at {config.tokens_per_tile} tokens each"


def alike_ranks(ranks: list[Footprint]) -> list[tuple[str, Footprint]]:
    """Groups neighbouring ranks that need the same memory."""
    runs = [(list(run), needs) for needs, run in itertools.groupby(range(len(ranks)), ranks.__getitem__)]
    return [(f"ranks {run[0]}-{run[-1]}, each" if run[1:] else f"rank {run[0]}", needs) for run, needs in runs]


def _memory_lines(ranks: list[Footprint]) -> Iterator[str]:
    for who, needs in alike_ranks(ranks):
        cache = megabytes(1000 * needs.kv_bytes_per_token)
        yield f"{who}: {megabytes(needs.weight_bytes)} of weights, and {cache} of KV cache per 1,000 tokens"
        if needs.state_bytes_per_sequence:
            yield f"{who}: {megabytes(needs.state_bytes_per_sequence)} of recurrent state per sequence"


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
