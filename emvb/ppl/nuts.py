"""PyMC's NUTS on the model's density, in coordinates that a Gaussian fit has made round."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from arviz_stats.base import array_stats
from pytensor.graph import Apply, Op

from emvb.arrays import Array, Parameters, Rng
from emvb.inference.density import Density
from emvb.inference.gaussian_q import GaussianQ
from emvb.ppl.model import uncompiled
from emvb.priors.supports import flatten

_STATS = ("diverging", "energy", "lp", "tree_depth", "n_steps", "step_size", "acceptance_rate")


class _Whitened(Op):
    """ln p(x, u) at u = q.mean + q.root ε, and its gradient in ε, by one E-step."""

    def __init__(self, density: Density, q: GaussianQ) -> None:
        self.density, self.q = density, q

    def make_node(self, noise: Any) -> Apply:
        return Apply(self, [noise], [pt.dscalar(), noise.type()])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        value, gradient = self.density.value_and_gradient(
            (self.q.mean + self.q.root @ inputs[0])[None]
        )
        outputs[0][0], outputs[1][0] = np.array(value[0]), np.nan_to_num(gradient[0] @ self.q.root)

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        return [cotangents[0] * outputs[1]]


def sample(
    density: Density, q: GaussianQ, draws: int, tune: int, chains: int, rng: Rng
) -> tuple[Array, Parameters]:
    """Draws of u, chain after chain, and the sampler's statistics (chains, draws)."""
    with pm.Model(), uncompiled():
        noise = pm.Flat("noise", shape=density.size)
        pm.Potential("density", _Whitened(density, q)(noise)[0])
        tree = pm.sample(
            draws,
            tune=tune,
            chains=chains,
            cores=1,
            nuts_sampler="pymc",
            target_accept=0.9,
            random_seed=rng,
            quiet=True,
            compute_convergence_checks=False,
        )
    u = q.mean + tree["posterior"]["noise"].values.reshape(-1, density.size) @ q.root.T
    return u, {name: tree["sample_stats"][name].values for name in _STATS}


def diagnose(blocks: list[Array], stats: Parameters) -> dict[str, float]:
    """The worst R-hat and effective sample sizes over the (relabelled) parameters."""
    values = np.concatenate([flatten(block) for block in blocks], axis=1)
    series = values[:, np.ptp(values, axis=0) > 0].T.reshape(-1, *stats["diverging"].shape)
    # One chain is compared with itself, half against half.
    halves = (
        series
        if series.shape[1] > 1
        else series[..., : series.shape[2] // 2 * 2].reshape(len(series), 2, -1)
    )
    return {
        "r_hat": float(np.max(array_stats.rhat(halves))),
        "ess_bulk": float(np.min(array_stats.ess(series))),
        "ess_tail": float(np.min(array_stats.ess(series, method="tail", prob=(0.05, 0.95)))),
        "divergences": int(stats["diverging"].sum()),
    }
