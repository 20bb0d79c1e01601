"""Formulas and their design matrices, against patsy and against columns written out in full."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import emvb
from emvb.data.design import Design
from emvb.data.formula import parse
from emvb.data.variables import read_new, read_training
from emvb.errors import InputError

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "y": RNG.normal(size=48),
        "x": RNG.uniform(1, 2, 48),
        "w": RNG.uniform(1, 2, 48),
        "a": np.tile(list("pqr"), 16),
        "b": np.repeat(["no", "yes"], 24),
        "g": np.repeat([2, 10, 33, 40], 12),
    }
)


def learn(text, source=FRAME, binomial=False, weights=None):
    formula_for = partial(parse, text, binomial=binomial)
    data = read_training(source, formula_for, weights, binomial)
    return Design.learn(formula_for(data.columns), data, full_rank=True), data


def fresh(design, data, source):
    return read_new(source, design.formula, data.columns, data.levels)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *[(text, text) for text in ("x + a", "0 + a + b", "x*a", "a*b - 1", "a/b", "a/x", "x:a")],
        *[(text, text) for text in ("a*b*x - a:b:x", "a:x + a:b + a", "-1 + x:a + x:b")],
        ("(x + w + a)^2", "(x + w + a)**2"),
        ("factor(g) + I(x^2) + I(-x^2 / 2 - w)", "C(g) + I(x**2) + I(-x**2 / 2 - w)"),
        ("sin(2 * pi * x) + cos(pi / w)", "np.sin(2 * np.pi * x) + np.cos(np.pi / w)"),
        ("x + a - x + w - 1 + 1", "a + w"),
        (". - w", "x + a + b + g"),
        ("log(x) * sqrt(w) + center(x)", "np.log(x) * np.sqrt(w) + center(x)"),
    ],
)
def test_columns_are_patsys(ours, theirs):
    import patsy

    design, data = learn(f"y ~ {ours}")
    found, expected = design.matrices(data).x, np.asarray(patsy.dmatrix(theirs, FRAME))
    assert found.shape == expected.shape == (48, len(design.names))
    assert not design.aliased
    assert np.abs(found[:, :, None] - expected[:, None]).max(axis=0).min(axis=0).max() < 1e-12


def test_names_follow_r_and_match_their_columns():
    design, data = learn("y ~ a * b + x:a")
    assert design.names[:6] == ("(Intercept)", "aq", "ar", "byes", "aq:byes", "ar:byes")
    column = design.matrices(data).x[:, design.names.index("x:aq")]
    assert_array_equal(column, (FRAME.a == "q") * FRAME.x)


def test_any_name_can_be_used():
    frame = FRAME.rename(columns={"y": "yield", "x": "dose (mg)", "w": "Sepal.Width"})
    design, _ = learn("yield ~ `dose (mg)` + Sepal.Width", frame)
    assert design.names == ("(Intercept)", "dose (mg)", "Sepal.Width")


def test_a_thousand_terms_are_no_deeper_than_one():
    assert len(parse("y ~ " + " + ".join(f"x{j}" for j in range(1000))).fixed) == 1001


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("(x | g)", [("g", ("(Intercept)", "x"), (2,))]),
        ("(0 + x | g)", [("g", ("x",), (1,))]),
        ("(x || g)", [("g", ("(Intercept)", "x"), (1, 1))]),
        ("(1 | g) + (0 + x + w | g)", [("g", ("(Intercept)", "x", "w"), (1, 2))]),
        ("(1 | b/a)", [("b", ("(Intercept)",), (1,)), ("b:a", ("(Intercept)",), (1,))]),
    ],
)
def test_random_terms(terms, expected):
    design, _ = learn(f"y ~ x + {terms}")
    assert [(each.name, each.names, each.blocks) for each in design.groupings] == expected


def test_rows_are_gathered_by_the_outermost_grouping():
    frame = FRAME.sample(frac=1, random_state=0)
    design, data = learn("y ~ g + (1 | g) + (1 | b)", frame)
    rows = design.matrices(data)
    assert data.lengths.tolist() == [24, 24]
    assert_array_equal(data.in_source_order(rows.x[:, 1]), frame.g)
    assert_array_equal(np.array(design.groupings[0].levels, int)[rows.groups[0]], rows.x[:, 1])


def test_learned_transforms_use_the_training_rows():
    design, data = learn("y ~ poly(x, 3) + scale(w) + offset(log(x))")
    rows, powers = design.matrices(data), np.vander(FRAME.x, 4, increasing=True)
    assert_allclose(np.abs(rows.x[:, 1:4]), np.abs(np.linalg.qr(powers)[0][:, 1:]), atol=1e-10)
    assert_allclose(rows.x[:, 4], (FRAME.w - FRAME.w.mean()) / FRAME.w.std())
    assert_allclose(rows.offset, np.log(FRAME.x))
    assert_allclose(design.matrices(fresh(design, data, FRAME[["x", "w"]][:2])).x, rows.x[:2])


@pytest.mark.parametrize("response", ["cbind(k, m - k)", "k / m"])
def test_binomial_responses(response):
    design, data = learn(f"{response} ~ x", FRAME.assign(k=2, m=FRAME.g), binomial=True)
    assert_array_equal(design.matrices(data).trials, FRAME.g)
    assert (design.matrices(data).y == 2).all()


def test_the_second_label_is_a_success():
    design, data = learn("b ~ x", binomial=True)
    assert_array_equal(design.matrices(data).y, FRAME.b == "yes")


def test_groups_are_recognised_whatever_the_source(tmp_path):
    design, data = learn("y ~ (1 | g)")
    (tmp_path / "new.csv").write_text("y,g\n1,33.0\n2,7\n3,\n4,2\n")
    new = fresh(design, data, tmp_path / "new.csv")
    assert new.in_source_order(design.groups(new)[0]).tolist() == [2, 4, 5, 0]


def test_a_dot_leaves_out_identifiers_groups_and_weights():
    frame = FRAME.assign(id=np.arange(48), a=FRAME.g.astype("category"))
    design, data = learn("y ~ . + (1 | g)", frame.drop(columns="b"), weights="w")
    assert design.names == ("(Intercept)", "x", "a10", "a33", "a40")
    assert "'id'" in data.notes[0]
    assert data.n == pytest.approx(FRAME.w.sum())


def test_a_column_that_the_formula_removes_gets_no_note():
    assert not learn("y ~ . - id", FRAME.assign(id=np.arange(48)))[1].notes


def test_a_label_seen_only_in_incomplete_rows_gets_no_column():
    design, data = learn("y ~ a", FRAME.assign(y=FRAME.y.where(FRAME.a != "p")))
    assert design.names == ("(Intercept)", "ar")
    with pytest.raises(InputError, match="row 1, column 'a' holds 'p', but the model knows only"):
        fresh(design, data, FRAME)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y ~ print(x)", "cannot use 'print"),
        ("y ~ np.log(x)", "cannot use"),
        ("y ~ I(open('file'))", "unexpected"),
        ("y ~ x +", "ends too soon"),
        ("y ~ x w", "unexpected 'w' at character 7"),
        ("~ x", "needs a response"),
        ("y ~ x | g", "brackets of its own"),
        ("y ~ x^2", r"write I\(x\^2\)"),
        ("y ~ 2 * x", "inside I"),
        ("y ~ y", "both sides"),
        ("y ~ . - W", "did you mean 'w'"),
        ("y ~ X", "did you mean 'x'"),
        ("y ~ log(x - w)", r"row \d+, column 'x' holds .* must be a finite number"),
        ("y ~ log(a)", "row 1, column 'a' holds 'p'"),
        ("a ~ x", "needs numbers"),
        ("y ~ poly(g, 4)", "distinct"),
        ("y ~ (1 | log(g))", "given by columns"),
        ("cbind(y, x) ~ w", "binomial"),
        ("y ~ " + "(" * 500 + "x" + ")" * 500, "nested"),
        ("y ~ " + "*".join(f"x{j}" for j in range(40)), "multiplies out"),
        ("y ~ factor(x):factor(w):a", "expands to"),
        ("y ~ (factor(x) | g)", "48 terms vary by g, and the limit is 30"),
    ],
    ids=lambda text: text[:24],
)
def test_bad_formulas_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        learn(text)


def test_a_comparison_is_an_indicator():
    x = np.arange(20.0)
    data = {"x": x, "y": np.sin(x) + 3 * (x >= 8), "late": 1.0 * (x >= 8)}
    ours, plain = (
        emvb.fit(emvb.Regression(formula), data, "least-squares").predict(data)
        for formula in ("y ~ I(x - 1 >= 7)", "y ~ late")
    )
    np.testing.assert_allclose(ours, plain)


@pytest.mark.parametrize("formula", ["y ~ sin(pi)", "y ~ sin(pi) + ."])
def test_a_column_named_pi_hides_the_number(formula):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["pi", "x"])
    frame["y"] = 2 * np.sin(frame["pi"]) + 1e-8 * np.cos(np.arange(50)) + 5
    fit = emvb.fit(emvb.Regression(formula), frame, "least-squares")
    assert fit.predict(frame) == pytest.approx(frame["y"].to_numpy())
