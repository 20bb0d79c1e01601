"""What a user should know before trusting a fit of their own model."""

from collections.abc import Iterator

from emvb.models.described import abridged
from emvb.ppl.user import routing
from emvb.ppl.user.blocks import Blocks
from emvb.ppl.user.integrating import Integration
from emvb.ppl.user.states import ENDLESS, family_of
from emvb.priors import Role
from emvb.protocols import Fitted

#: A list of states is too short if any latent count has this much probability on its last.
_AT_THE_END = 1e-3


def on(joint: Blocks, fitted: Fitted) -> list[str]:
    return [*_coarse_grid(joint, fitted), *_short_lists(joint, fitted), *_unknowns(joint)]


def _coarse_grid(joint: Blocks, fitted: Fitted) -> Iterator[str]:
    """The rule was chosen at the first θ, so it is tested again at the last."""
    exact = joint.analysis.exact
    if isinstance(exact, Integration) and (checks := routing.yardsticks(exact)):
        theta = joint.theta(fitted.centre)
        error = abs(exact.infer(theta)[0][0] - checks[0].infer(theta)[0][0])
        if error > 10 * routing.allowed_error(exact):
            yield f"quadrature is off by {error:.2g} nats here; check the fit by mcem"


def _short_lists(joint: Blocks, fitted: Fitted) -> Iterator[str]:
    reading = joint.analysis.reading
    for variable in reading.latents:
        name, kept = variable.name, fitted.latents.get(f"{variable.name}_probabilities")
        if (
            kept
            and name in reading.source.values
            and family_of(reading.source.model[name]) in ENDLESS
        ):
            last = kept.mean.reshape(-1, len(variable.states))[:, -1].max()
            if last > _AT_THE_END:
                yield (
                    f"{name} has probability up to {last:.2g} of being {variable.states[-1]}, the "
                    "last of its `states`, so cutting it off there biases the fit; list more"
                )


def _unknowns(joint: Blocks) -> Iterator[str]:
    felt = [each.name for each in joint.analysis.felt]
    if idle := [name for name in joint.named(Role.MAXIMUM) if name not in felt]:
        yield (
            f"the likelihood does not depend on {abridged(idle)}, so this is no estimate of "
            "that; use map, or name the variables that depend on it in `latent`"
        )
    if reason := joint.analysis.prior.unknown_mass(joint.named(Role.MODE)):
        yield f"{reason}, so the objective includes an unknown constant"
