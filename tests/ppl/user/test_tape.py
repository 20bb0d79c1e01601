"""The tape against PyTensor, finite differences, and changing one site at a time."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode

from emvb.ppl.user.reading import quietly
from emvb.ppl.user.tape.build import Tape
from emvb.ppl.user.tape.lowering import Lowering
from emvb.ppl.user.tape.program import Node, Program, expand
from emvb.ppl.user.tape.reach import degrees, reaches

DESIGN = np.eye(3)[[0, 0, 1, 2, 2, 1]]
ROWS = np.arange(6)


def positive(x):
    return x.T @ x + np.eye(3)


def mapped(x, z):
    return pytensor.scan(lambda row, j: row[j] ** 2, sequences=[x, z], return_updates=False)


def recurrent(x, z):
    def step(j, before, last):
        return pt.tanh(before - last) + x[0, j]

    taps = [{"initial": x[1, :2], "taps": [-2, -1]}]
    return pytensor.scan(step, sequences=z, outputs_info=taps, return_updates=False)


#: Functions of x (6, 3) and of labels z (6,) in 0, 1, 2.
GRAPHS = {
    "arithmetic": lambda x, z: (x[:, 0] - z) ** 2 / (1 + x[:, 1] ** 2) + z * pt.exp(x[0, 0]) * 3,
    "special": lambda x, z: pt.gammaln(pt.exp(x)) + pt.erf(x) + pt.log1mexp(-pt.softplus(x)),
    "cases": lambda x, z: pt.switch(z[:, None] > 0, pt.clip(x, -0.5, 0.5), pt.maximum(x, 0)),
    "row by label": lambda x, z: x[z],
    "cell by label": lambda x, z: x[ROWS, z],
    "from the end": lambda x, z: x[::-2, -z[0]],
    "pairs": lambda x, z: x[z[:-1], z[1:]],
    "two lookups": lambda x, z: x[z[:-1]][ROWS[:5], z[1:]],
    "apart": lambda x, z: x.reshape((3, 2, 3))[z[:4], :, z[2:]],
    "after a slice": lambda x, z: x.reshape((2, 3, 3))[:, z.reshape((2, 3))],
    "mask": lambda x, z: (x[:, 0] * z)[ROWS % 2 == 0],
    "set": lambda x, z: x[1:3, 0].set(x[z[:2], 1]),
    "set by label": lambda x, z: pt.zeros((6, 3))[ROWS, z].set(x[:, 0]),
    "add by label": lambda x, z: pt.ones(3)[z].inc(x[:, 0]),
    "add by group": lambda x, z: pt.zeros(3)[[0, 0, 1, 2, 2, 1]].inc(x[:, 0] * z),
    "joined": lambda x, z: pt.concatenate([x[z, :2], pt.ones((6, 1)), z[:, None]], axis=1),
    "split": lambda x, z: pt.split(x[z], [2, 4], n_splits=2)[1].T.ravel(),
    "reductions": lambda x, z: x[z].sum(0) + x[z].prod(0) + x.max(0) + x[z].mean(),
    "soft": lambda x, z: (
        pt.special.softmax(x[z], axis=0) + pt.logsumexp(x[z], 0) + pt.logaddexp(x, 1)
    ),
    "running": lambda x, z: pt.cumsum(x[z], axis=0) + pt.cumprod(x[z], axis=1),
    "design": lambda x, z: DESIGN @ (x[0] * z[:3]),
    "design on the right": lambda x, z: (x[:, 0] * z) @ DESIGN,
    "products": lambda x, z: x[z] @ x.T @ x[:, 0] + pt.dot(z, x[:, 1]),
    "factor": lambda x, z: (
        pt.linalg.cholesky(positive(x[z])) + pt.linalg.cholesky(positive(x), lower=False)
    ),
    "solves": lambda x, z: (
        pt.linalg.solve(positive(x), x[z].T)
        + pt.linalg.solve_triangular(positive(x), x[z].T, lower=False)
        + pt.linalg.cho_solve((pt.linalg.cholesky(positive(x)), True), x.T)
    ),
    "many solves": lambda x, z: pt.linalg.solve_triangular(
        pt.stack([positive(x), positive(2 * x), positive(x**2)])[z], x, lower=True, b_ndim=1
    ),
    "one matrix": lambda x, z: pt.linalg.solve(positive(x), x[z], b_ndim=1),
    "determinant": lambda x, z: pt.linalg.det(positive(x[z])) * pt.diag(pt.linalg.inv(positive(x))),
    "no rule": lambda x, z: pt.linalg.eigh(positive(x[z]))[0] + pt.sort(x[z[0]]),
    "mapped": mapped,
    "recurrent": recurrent,
}


def lowered(graph):
    x, z = pt.dmatrix(shape=(6, 3)), pt.lvector(shape=(6,))
    inputs = [Node((6, 3), "f"), Node((6,), "i")]
    output = graph(x, z)
    (node,) = Lowering(Tape()).graph([output], dict(zip([x, z], inputs, strict=True)))
    return (x, z, output), inputs, node


@pytest.mark.parametrize("name", GRAPHS)
def test_values_gradients_and_reach(name):
    rng = np.random.default_rng(0)
    with quietly():
        (*symbols, output), inputs, node = lowered(GRAPHS[name])
        theirs = pytensor.function(symbols, output, Mode("py", None), on_unused_input="ignore")
        program, x = Program(inputs, [node]), rng.standard_normal((2, 1, 6, 3))
        # Labels that differ between members, that are shared by them, and that are all alike.
        for shape in [(2, 3, 6), (1, 3, 6), (1, 3, 1)]:
            z = rng.integers(3, size=shape)
            full = np.broadcast_to(z, (2, 3, 6))
            expected = [[theirs(x[b, 0], full[b, c].copy()) for c in range(3)] for b in range(2)]
            run, size = program.run(x, z), np.shape(expected)
            np.testing.assert_allclose(expand(program.outputs(run)[0], size), expected, 1e-9, 1e-12)

            weights, step = rng.standard_normal(size), 1e-6 * rng.standard_normal(x.shape)
            rise = (weights * (program(x + step, z)[0] - program(x - step, z)[0])).sum() / 2
            (slope,) = program.pull(run, [weights], range(1))
            assert (slope * step).sum() == pytest.approx(rise, rel=1e-5)

        (reach,) = reaches([node], {inputs[1]: ROWS})
        for site in ROWS:
            z = rng.integers(3, size=(1, 20, 6))
            moved = z.copy()
            moved[..., site] = (z[..., site] + 1) % 3
            change = expand(program(x, moved)[0] - program(x, z)[0], (20, *node.shape))
            felt = (np.abs(change) > 1e-12).any(axis=(0, 1)).ravel()
            listed = (reach == site).any(axis=1)
            assert not (felt & ~listed).any()
            if name not in (
                "cases",
                "running",
                "factor",
                "solves",
                "add by label",
                "set by label",
                "no rule",
            ):
                assert (felt == listed).all()


@pytest.mark.parametrize(
    ("graph", "degree"),
    [
        (lambda x, z: (DESIGN @ x[0] - pt.cumsum(x[:, 1])) ** 2 / pt.exp(z), 2),
        (lambda x, z: x[:, 0] * x[:, 1] * x[0, 0], 3),
        (lambda x, z: pt.switch(z > 0, x[z, 0], 0), 1),
        (lambda x, z: pt.switch(x > 9, x, x**2), np.inf),
        (lambda x, z: 1 / x, np.inf),
    ],
)
def test_degree(graph, degree):
    _, inputs, node = lowered(graph)
    assert degrees([node], inputs[:1]) == [degree]


def test_logarithms_survive_the_tails():
    def graph(x, z):
        chance = pt.sigmoid(x)
        return pt.log(chance) + pt.log(1 - chance) + pt.log1p(-chance) + pt.log(pt.exp(x).sum())

    _, inputs, node = lowered(graph)
    x = np.full((1, 1, 6, 3), 1e4)
    np.testing.assert_allclose(Program(inputs[:1], [node])(x)[0], -1e4 + np.log(18))
