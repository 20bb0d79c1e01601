"""One iteration of EM and of VB on a Gaussian HMM, against hmmlearn in both of its modes."""

import logging

import numpy as np
from common import gaussian_parameters, one_thread, seconds, table, textbook
from hmmlearn.hmm import GaussianHMM
from hmmlearn.vhmm import VariationalGaussianHMM

import emvb

ITERATIONS = 10
SHAPES = [(200_000, 3), (100_000, 8), (20_000, 32)]


def compare(length, k, d=2):
    rng, model = np.random.default_rng(0), emvb.HMM(emvb.Gaussian(), k)
    transitions = 0.8 * np.eye(k) + 0.2 * rng.dirichlet(np.ones(k), k)
    truth = {"initial": np.full(k, 1 / k), "transitions": transitions}
    truth |= gaussian_parameters(d, k, rng, separation=2 * np.sqrt(k))
    x = model.simulate(length, truth).data
    plain = {"covariance_type": "full", "n_iter": ITERATIONS, "tol": -np.inf}

    def their_em(mode):
        peer = GaussianHMM(k, init_params="", covars_prior=0, implementation=mode, **plain)
        peer.startprob_, peer.transmat_ = truth["initial"], transitions
        peer.means_, peer.covars_ = truth["means"], truth["covariances"]
        return peer.fit(x)

    # hmmlearn's VB always starts by k-means, so it is started once and then only continued.
    vb = VariationalGaussianHMM(k, random_state=0, **plain | {"n_iter": 1}).fit(x)
    vb.set_params(n_iter=ITERATIONS, init_params="")
    vb._init = lambda *_: None
    vb.monitor_.n_iter = ITERATIONS

    ours = textbook(model, x, ITERATIONS, init=truth).log_likelihood
    np.testing.assert_allclose(ours, their_em("scaling").score(x), rtol=1e-9)
    for method, theirs in {
        "em": their_em,
        "vb": lambda m: vb.set_params(implementation=m).fit(x),
    }.items():
        jobs = [lambda m=mode, run=theirs: run(m) for mode in ("log", "scaling")]
        jobs.append(lambda name=method: textbook(model, x, ITERATIONS, name, init=truth))
        default, scaling, own = 1e3 * seconds(*jobs, repeats=1) / ITERATIONS
        times = [f"{default:.0f}", f"{scaling:.0f}", f"{own:.1f}"]
        yield [
            f"{length:,}, {k}",
            method,
            *times,
            f"**{default / own:.0f}×**",
            f"**{scaling / own:.1f}×**",
        ]


if __name__ == "__main__":
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    header = ["rows, k", "method", "default", "scaling", "emvb", "over default", "over scaling"]
    with one_thread():
        rows = (row for shape in SHAPES for row in compare(*shape))
        table("Milliseconds an HMM iteration: hmmlearn and emvb", header, rows)
