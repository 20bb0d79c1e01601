"""PyMC's NUTS on the model's density, in coordinates ε that make it round: u = mean + root ε.

A Gaussian fit gives the first such coordinates, and the chains' warm-up, pooled, improves them.
The chains advance in lockstep, so that one pass over the data serves them all.
"""

from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from arviz_stats.base import array_stats
from pytensor.graph import Apply, Op
from scipy.linalg import solve_triangular

from emvb.arrays import Array, Parameters, Rng
from emvb.inference.density import Density
from emvb.inference.gaussian_q import GaussianQ, lower_root
from emvb.ppl.lockstep import ask, together
from emvb.ppl.model import uncompiled
from emvb.priors.supports import flatten

#: ArviZ's name for each statistic that is kept, and the sampler's.
_STATS = {
    "diverging": "diverging",
    "energy": "energy",
    "lp": "model_logp",
    "tree_depth": "depth",
    "n_steps": "tree_size",
    "step_size": "step_size",
    "acceptance_rate": "mean_tree_accept",
}
#: The shares of the warm-up after which the coordinates are renewed. The rest tunes the step alone.
_RENEWALS = (0.1, 0.3, 0.7)


class _Asked(Op):
    """A log-density and its gradient, as `lockstep` answers them."""

    def __init__(self) -> None:
        # Each trajectory starts by asking about a point of the one before.
        self.recall = lru_cache(512)(lambda point: ask(np.frombuffer(point)))

    def make_node(self, noise: Any) -> Apply:
        return Apply(self, [noise], [pt.dscalar(), noise.type()])

    def perform(self, node: Apply, inputs: list[Array], outputs: list[list[Any]]) -> None:
        outputs[0][0], outputs[1][0] = map(np.array, self.recall(inputs[0].tobytes()))

    def pullback(self, inputs: list[Any], outputs: list[Any], cotangents: list[Any]) -> list[Any]:
        return [cotangents[0] * outputs[1]]


class _Path(NamedTuple):
    """One chain's positions (steps, size), and the sampler's statistics at each."""

    noise: Array
    stats: list[dict[str, Any]]


def sample(
    density: Density, q: GaussianQ, draws: int, tune: int, chains: int, rng: Rng
) -> tuple[Array, Parameters]:
    """Draws of u, chain after chain, and the sampler's statistics (chains, draws)."""
    with pm.Model(), uncompiled():
        pm.Potential("density", (asked := _Asked())(pm.Flat("noise", shape=density.size))[0])
        settings = {"scaling": np.ones(density.size), "target_accept": 0.9}
        samplers = [pm.NUTS(**settings, rng=own) for own in rng.spawn(chains)]

    def evaluate(noise: Array) -> tuple[Array, Array]:
        values, gradients = density.value_and_gradient(q.mean + noise @ q.root.T)
        return values, np.nan_to_num(gradients @ q.root)

    def advance(starts: Array, steps: int) -> list[_Path]:
        asked.recall.cache_clear()
        jobs = [partial(_walk, *chain, steps) for chain in zip(samplers, starts, strict=True)]
        return together(jobs, lambda points: list(zip(*evaluate(np.array(points)), strict=True)))

    # Chains that start apart give R-hat something to see.
    starts = rng.uniform(-1, 1, (chains, density.size))
    starts[~np.isfinite(evaluate(starts)[0])] = 0
    ends = np.unique((tune * np.array([0, *_RENEWALS, 1])).astype(int))
    for done, end in pairwise(ends):
        paths = advance(starts, end - done)
        starts = np.array([path.noise[-1] for path in paths])
        if end < tune:
            noise = np.concatenate([path.noise for path in paths])
            root = rounding(noise, evaluate(noise)[1])
            q = GaussianQ(q.mean, q.root @ root)
            starts = solve_triangular(root, starts.T, lower=True).T
    for sampler in samplers:
        sampler.stop_tuning()
    paths = advance(starts, draws)
    stats = {
        name: np.array([[each[key] for each in path.stats] for path in paths])
        for name, key in _STATS.items()
    }
    return q.mean + np.concatenate([path.noise for path in paths]) @ q.root.T, stats


def _walk(sampler: pm.NUTS, start: Array, steps: int) -> _Path:
    point, path = {"noise": start}, _Path(np.empty((steps, len(start))), [])
    for index in range(steps):
        point, (stats,) = sampler.step(point)
        path.noise[index] = point["noise"]
        path.stats.append({key: stats[key] for key in _STATS.values()})
    return path


def rounding(points: Array, gradients: Array) -> Array:
    """The lower root of the Σ under which draws (count, size) and their gradients look alike.

    It solves Σ cov(gradients) Σ = cov(points), which is exact for a Gaussian from few draws. Both
    covariances also count `size` draws of a standard normal, so that directions which the chains
    have hardly seen keep their scale.
    """
    standard = np.sqrt(size := points.shape[1]) * np.eye(size)
    spread, steepness = (
        lower_root(np.vstack([rows - rows.mean(axis=0), standard])) for rows in (points, gradients)
    )
    # With these roots S and G, the equation is (Gᵀ Σ G)² = (Gᵀ S)(Gᵀ S)ᵀ.
    axes, sizes, _ = np.linalg.svd(steepness.T @ spread)
    return lower_root(solve_triangular(steepness.T, axes * np.sqrt(sizes)).T)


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
