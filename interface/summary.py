"""An artifact described, for people and for programs."""

import dataclasses
from typing import Any

from lmkiln.artifacts.reader import Artifact


def as_json(artifact: Artifact) -> dict[str, Any]:
    manifest = artifact.manifest
    plans = [
        {
            "key": str(plan.key),
            **dataclasses.asdict(plan.key),
            "ops": plan.ops,
            "probe_tolerance": dataclasses.asdict(plan.probe_tolerance),
            "built_with": plan.built_with,
        }
        for plan in manifest.plans
    ]
    return {**dataclasses.asdict(manifest), "plans": plans, "weight_bytes": artifact.weight_bytes}


def as_text(artifact: Artifact, with_ops: bool) -> str:
    manifest = artifact.manifest
    source, dimensions, settings = manifest.source, manifest.dimensions, manifest.settings
    weights = "float" if settings["quant"] == "none" else f"W4A16 in groups of {settings['group_size']}"
    if calibration := settings["calibration"]:
        weights += f", by AWQ on {calibration['tokens']:,} tokens of {calibration['text']}"
    size = sum(file.size for file in manifest.files.values())
    rows = [
        ("Artifact", str(artifact.folder)),
        ("Model", source.name + (" (RANDOM WEIGHTS: for timing and sizing only)" if source.random_weights else "")),
        ("Shape", f"{source.family}, {dimensions.parameters / 1e6:,.1f}M parameters, context {dimensions.context}"),
        ("Weights", weights),
        ("Size", f"{_megabytes(size)}, of which weights {_megabytes(artifact.weight_bytes)}"),
    ]
    if quality := manifest.quality:
        agreement = f"top-1 agreement {quality.top1_agreement:.1%}"
        rows.append(
            ("Quality", f"KL {quality.kl:.3f} from the float model, {agreement}, on {quality.tokens:,} held-out tokens")
        )
    for plan in manifest.plans:
        rows.append(("Plan", str(plan.key)))
        if with_ops:
            rows.append(("", ", ".join(f"{count} {name}" for name, count in plan.ops.items())))
    return "\n".join(f"{label:<9}{text}" for label, text in rows)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
