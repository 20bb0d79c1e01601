"""Whole default fits of mixtures, k-means, HMMs and PPCA, beside their peers' usual settings.

The peers stop at their own tolerances, so the last column says how much better emvb's optimum is.
"""

import numpy as np
from common import gaussian_parameters, one_thread, seconds, table
from hmmlearn.hmm import GaussianHMM
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.mixture import BayesianGaussianMixture, GaussianMixture

import emvb

#: Rows, columns and components.
SIZES = [(300, 2, 3), (3_000, 4, 5), (100_000, 8, 6)]
#: The typical distance between two means, in standard deviations.
SEPARATIONS = {"distinct": 12.0, "overlapping": 4.0}
GAUSSIAN = emvb.Gaussian()


def rows(n, d, k, separation):
    """Clusters that persist from row to row, which only the HMM notices."""
    truth = gaussian_parameters(d, k, np.random.default_rng([n, d]), separation)
    truth |= {"initial": np.full(k, 1 / k), "transitions": 0.9 * np.eye(k) + 0.1 / k}
    return emvb.HMM(GAUSSIAN, k).simulate(n, truth).data


def mixture(x, k):
    peer = GaussianMixture(k, n_init=10, random_state=0)
    return emvb.Mixture(GAUSSIAN, k), "em", peer, lambda: peer.score(x) * len(x)


def variational(x, k):
    """The two bounds are under different priors, and cannot be compared."""
    peer = BayesianGaussianMixture(n_components=k, n_init=10, random_state=0)
    return emvb.Mixture(GAUSSIAN, k), "vb", peer, None


def k_means(x, k):
    peer, model = KMeans(k, n_init=10, random_state=0), emvb.KMeans(k)

    def objective():
        found = {"means": peer.cluster_centers_}
        return emvb.fit(model, x, init=found, max_iter=0).objective.value

    return model, "em", peer, objective


def hidden_markov(x, k):
    class TenStarts:
        def fit(self, x):
            each = (
                GaussianHMM(k, "full", n_iter=100, implementation="scaling", random_state=seed)
                for seed in range(10)
            )
            self.best = max(hmm.fit(x).monitor_.history[-1] for hmm in each)

    peer = TenStarts()
    return emvb.HMM(GAUSSIAN, k), "em", peer, lambda: peer.best


def principal_components(x, k):
    peer = PCA(x.shape[1] // 2)
    return emvb.PPCA(x.shape[1] // 2), "em", peer, lambda: peer.score(x) * len(x)


JOBS = {
    "Mixture, `em`": mixture,
    "Mixture, `vb`": variational,
    "k-means": k_means,
    "HMM": hidden_markov,
    "PPCA": principal_components,
}
#: These peers take a minute or more on the largest size.
SLOW_PEERS = (variational, hidden_markov)


def contest(job, size, separation):
    x = rows(*size, separation)
    model, method, peer, their_objective = job(x, size[-1])
    fit, small = emvb.fit(model, x, method), len(x) < 1000
    jobs = (lambda: peer.fit(x)), (lambda: emvb.fit(model, x, method))
    theirs, ours = 1e3 * seconds(*jobs, repeats=3 if small else 1, warm_up=small)
    gain = f"{fit.objective.value - their_objective():+z,.2f}" if their_objective else ""
    return f"{theirs:,.1f}", f"{ours:,.1f}", f"**{theirs / ours:.1f}×**", gain


if __name__ == "__main__":
    contests = (
        [name, "{:,}, {}, {}".format(*size), clusters, *contest(job, size, separation)]
        for name, job in JOBS.items()
        for size in SIZES[: 2 if job in SLOW_PEERS else 3]
        for clusters, separation in list(SEPARATIONS.items())[job is principal_components :]
    )
    header = ["fit", "n, d, k", "clusters", "peer", "emvb", "ratio", "gain (nats)"]
    with one_thread():
        table("Milliseconds for a whole fit", header, contests)
