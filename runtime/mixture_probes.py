"""Runs each router and each expert by itself on the real device, and refuses a plan in which one is wrong."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lmkiln.artifacts.mixture_probes import MIXTURE_PROBES_FILE, MixtureProbe, decode_mixture_probes, expert_inputs
from lmkiln.artifacts.plans import Mixture
from lmkiln.errors import CheckError
from lmkiln.runtime.sessions.base import Session


def replay_mixture_probes(session: Session) -> None:
    """Every rank must call it, since they add up their shares of the experts."""
    if not (mixtures := session.plan.mixtures):
        return
    probes = decode_mixture_probes(session.files.artifact.read(MIXTURE_PROBES_FILE))
    # No rank stops at its first fault, or the others would wait for it.
    faults = [fault for name, mixture in mixtures.items() for fault in _faults(session, name, mixture, probes[name])]
    if faults:
        raise CheckError(
            f"The plan {session.key} failed its probes on {session.place} in {faults[0]}. It would give wrong answers, "
            "so it was not started."
        )


def _faults(session: Session, name: str, mixture: Mixture, probe: MixtureProbe) -> Iterator[str]:
    limits = session.plan.mixture_tolerance
    assert limits is not None
    taken = (mixture.x, mixture.choices, mixture.weights)

    def run(inputs: Sequence[Tensor], *outputs: str) -> list[Tensor]:
        typed = (x.to(session.device, session.dtype if x.is_floating_point() else torch.int32) for x in inputs)
        given = dict(zip(taken, typed, strict=False))
        return session.run_part(given | {mixture.router_x or mixture.x: given[mixture.x]}, outputs)

    choices, weights = run([probe.x], mixture.choices, mixture.weights)
    router_errors = probe.router_errors(choices.view(torch.int32), weights)  # kernels give them in the plan's type
    [outputs] = run(expert_inputs(probe.x, len(probe.outputs), probe.choices.shape[1]), mixture.output)
    if session.group and mixture.share:
        outputs = session.group.all_reduce(outputs)
    for what, errors, limit in (
        ("the router's weight for expert", router_errors, limits.router),
        ("the output of expert", probe.expert_errors(outputs), limits.expert),
    ):
        if (worst := float(errors.max())) > limit:
            expert = int(errors.argmax())
            yield f"{name}: {what} {expert} is off by {worst:.3g} of its size, where {limit:.3g} is allowed"
