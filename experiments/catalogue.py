"""One simulated example of every model, at any size, and the table of the methods that fit it.

Run as a script, it writes that table into docs/models.md.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import emvb

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
TABLE = re.compile(r"(?<=<!-- methods -->\n).*?(?=<!-- end -->)", re.DOTALL)
METHODS = ("em", "map", "hard-em", "least-squares", "mcem", "vem", "vb", "advi", "nuts")


class Example(NamedTuple):
    """A spec file's keys, and a table for them."""

    keys: dict[str, Any]
    frame: pd.DataFrame

    @property
    def spec(self):
        return emvb.Spec.from_keys(self.keys)


def columns(values, prefix="y"):
    return pd.DataFrame(values).add_prefix(prefix)


def chain(n, rng, stay=0.9):
    """A sticky sequence of 0s and 1s."""
    return np.cumsum(rng.random(n) > stay) % 2


def clusters(keys, labels):
    def make(n, rng):
        centres = np.array([[0, 0], [3, 1.5]])[labels(n, rng)]
        return Example(keys, columns(centres + rng.normal(size=(n, 2))))

    return make


def regression(n, rng):
    x = rng.normal(size=(n, 4))
    frame = columns(x, "x").assign(y=1 + x @ [2, -1, 0, 0] + rng.normal(size=n))
    return Example({"model": "regression", "formula": "y ~ ."}, frame)


def factors(name):
    def make(n, rng):
        loadings = np.array([[1, 0.8, 1.2, 0.1, 0.2, 0], [0, 0.3, -0.2, 1.5, 1, 1.1]])
        rows = rng.normal(size=(n, 2)) @ loadings + 0.6 * rng.normal(size=(n, 6))
        return Example({"model": name, "k": 2}, columns(rows))

    return make


def local_level(n, rng):
    series = np.cumsum(0.5 * rng.normal(size=n)) + rng.normal(size=n)
    return Example({"model": "local-level"}, columns(series))


def state_space(n, rng):
    truth = {
        "transition": [[0.8, 0.3], [-0.3, 0.7]],
        "loadings": [[1, 0], [0.5, 1], [-0.7, 0.6], [0.3, -1]],
        "observation_variances": [0.5] * 4,
    }
    rows = emvb.StateSpace(2).simulate(n, truth, seed=int(rng.integers(2**31))).data
    return Example({"model": "state-space", "k": 2}, columns(rows))


def mixed(family, crossed=False):
    def make(n, rng):
        g, h, x = np.arange(n) // 10, rng.integers(12, size=n), rng.normal(size=n)
        mean = 0.3 + x + rng.normal(size=g[-1] + 1)[g] + crossed * rng.normal(size=12)[h]
        y = mean + rng.normal(size=n) if family == "gaussian" else rng.binomial(1, expit(mean))
        keys = {"model": "mixed", "family": family, "formula": "y ~ x + (1 | g)"}
        keys["formula"] += " + (1 | h)" * crossed
        return Example(keys, pd.DataFrame({"y": y, "x": x, "g": g, "h": h}))

    return make


def irt(n, rng):
    logits = rng.normal(size=(n, 1)) * [1, 1.4, 0.8, 1.2, 1, 1.5] + np.linspace(-1, 1, 6)
    return Example({"model": "irt"}, columns(rng.binomial(1, expit(logits)), "item"))


def factorial(chains):
    def make(n, rng):
        states = np.column_stack([chain(n, rng) for _ in range(chains)])
        effects = 2 * np.eye(chains, 4) + rng.normal(0, 0.5, (chains, 4))
        rows = states @ effects + 0.7 * rng.normal(size=(n, 4))
        return Example({"model": "factorial-hmm", "chains": chains, "k": 2}, columns(rows))

    return make


def topics(k, length):
    def make(n, rng):
        words = np.kron(np.eye(k), np.ones(3)) + 0.05
        chances = rng.dirichlet([0.3] * k, n // 3) @ words / words[0].sum()
        return Example({"model": "lda", "k": k}, columns(rng.multinomial(length, chances), "word"))

    return make


def coin(n, rng):
    return rng.binomial(1, 0.4, n)


MAKERS = {
    "Mixture": clusters({"k": 2}, coin),
    "k-means": clusters({"model": "kmeans", "k": 2}, coin),
    "HMM": clusters({"model": "hmm", "k": 2}, chain),
    "Regression": regression,
    "PPCA": factors("ppca"),
    "Factor analysis": factors("factor-analysis"),
    "Local level": local_level,
    "State space": state_space,
    "Linear mixed": mixed("gaussian"),
    "Logistic mixed, one grouping": mixed("bernoulli"),
    "Logistic mixed, crossed": mixed("bernoulli", crossed=True),
    "IRT": irt,
    "Factorial HMM, 2 chains": factorial(2),
    "Factorial HMM, 24 chains": factorial(24),
    "LDA, short documents": topics(2, 8),
    "LDA, long documents": topics(8, 200),
}


def example(name, n=300, seed=0):
    return MAKERS[name](n, np.random.default_rng(seed))


def method_table():
    """What `explain` says of each example, as Markdown."""
    rows = [["Model", "p(z \\| x; θ)", *(f"`{name}`" for name in METHODS)], ["---"] * 11]
    for name in MAKERS:
        case = example(name, 120)
        found = emvb.explain(case.spec, case.frame)
        marks = {method: "✓" for method in METHODS if method not in found.unavailable}
        if "vem" in marks:
            marks["vem"] = ", ".join(found.families)
        route = found.latent.route if found.latent.tractable else "none found"
        rows.append([name, route, *(marks.get(method, "") for method in METHODS)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: method_table(), PAGE.read_text("utf-8")), "utf-8")
