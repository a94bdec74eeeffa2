"""`lmkiln bench`."""

import logging
from dataclasses import dataclass

from lmkiln.errors import UsageError
from lmkiln.plugins.architectures import local_gpu
from lmkiln.runtime.loading import LoadedModel
from lmkiln.runtime.timing import DecodeTiming, PrefillTiming, largest_batch, time_decode, time_prefill

log = logging.getLogger(__name__)

_BATCHES = (1, 16, 64, 256)


@dataclass(frozen=True)
class BenchReport:
    model: str
    random_weights: bool
    plan: str
    device: str
    decode: list[DecodeTiming]
    prefill: PrefillTiming | None


def parse_batches(text: str) -> list[int]:
    sizes = [size.strip() for size in text.split(",")]
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise UsageError(f"--batch takes positive integers with commas between them, not {text!r}.")
    return [int(size) for size in sizes]


def run_bench(model: LoadedModel, batches: list[int] | None, context: int, prefill: int) -> BenchReport:
    executor, most = model.executor, largest_batch(model, context)
    if batches is None:
        batches = [batch for batch in _BATCHES if batch <= max(most, 1)]
    elif max(batches) > max(most, 1):
        raise UsageError(f"This plan runs at most {most} sequences of {context} tokens at once, not {max(batches)}.")

    first_token = time_prefill(model, prefill) if prefill else None
    decode = []
    for batch in batches:
        log.info("Timing batch %d.", batch)
        decode.append(time_decode(model, batch, context))
    source = executor.artifact.manifest.source
    device = str(local_gpu()) if executor.device.type == "cuda" else "CPU"
    return BenchReport(source.name, source.random_weights, str(executor.key), device, decode, first_token)


def format_report(report: BenchReport) -> str:
    lines = [f"{report.model}{' (random weights)' if report.random_weights else ''}, {report.plan}, {report.device}"]
    for timing in report.decode:
        what = f"decode, batch {timing.batch}, context {timing.context}"
        lines.append(f"{what:<36}{timing.tokens_per_s:>10,.0f} tokens/s{timing.step_ms:>10.2f} ms a step")
    if prefill := report.prefill:
        what = f"prefill, {prefill.tokens} tokens"
        lines.append(
            f"{what:<36}{prefill.tokens_per_s:>10,.0f} tokens/s{prefill.first_token_ms:>10.2f} ms to the first token"
        )
    return "\n".join(lines)
