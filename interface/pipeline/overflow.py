"""Handles models whose activations overflow float16."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from lmkiln.artifacts.manifest import LinearReport
from lmkiln.artifacts.plans import PlanKey
from lmkiln.compiler.backends.targets import dtypes_of
from lmkiln.compiler.ir.evaluator import Float16Overflow
from lmkiln.errors import UsageError

log = logging.getLogger(__name__)

_LARGEST = torch.finfo(torch.float16).max


def check_peaks(reports: Sequence[LinearReport], keys: Sequence[PlanKey]) -> None:
    """Raises if calibration saw values too large for a float16 plan. It reads far more text than the probes do."""
    if not reports or not any(key.dtype == "float16" for key in keys):
        return
    if first := next((report for report in reports if report.peak > _LARGEST), None):
        raise Float16Overflow(first.name)
    largest = max(reports, key=lambda report: report.peak)
    if largest.peak > _LARGEST / 2:
        log.warning(
            "%s reaches %.0f on the calibration text, and float16 ends at %.0f. Other text may overflow it.",
            *(largest.name, largest.peak, _LARGEST),
        )


def widened(keys: Sequence[PlanKey], overflow: Float16Overflow, requested_dtype: str) -> list[PlanKey]:
    """The same plans in a wider type than float16, under `--dtype auto`. An explicit `--dtype float16` is refused."""
    narrow = [key for key in keys if key.dtype == "float16"]
    wider = {key: dtype for key in narrow if (dtype := _wider_dtype(key))}
    if stuck := sorted({key.arch or key.target for key in narrow if key not in wider}):
        raise UsageError(
            f"{overflow.where} overflows float16, and there is no wider type on {', '.join(stuck)}. "
            "For such a machine, compile with --target onnx --dtype float32."
        ) from overflow
    dtypes = " or ".join(sorted(set(wider.values())))
    if requested_dtype != "auto":
        raise UsageError(f"{overflow.where} overflows float16. Leave out --dtype, to get {dtypes}.") from overflow
    log.warning("%s overflows float16, so the plans use %s.", overflow.where, dtypes)
    return [replace(key, dtype=wider.get(key, key.dtype)) for key in keys]


def _wider_dtype(key: PlanKey) -> str | None:
    return next((dtype for dtype in dtypes_of(key.target, key.arch) if dtype != "float16"), None)
