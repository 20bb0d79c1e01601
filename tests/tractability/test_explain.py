import json

import numpy as np
import pytest

import emvb
from emvb import HMM, Gaussian, Mixture, Poisson
from tests.cases import CASES, EVERY, table

FAITHFUL, COUNTS = table("faithful"), table("earthquakes")[["count"]]
NONE = "no exact route found"


@pytest.mark.parametrize(
    ("model", "data", "roles", "route"),
    [
        (Mixture(Gaussian(), 1), FAITHFUL, {}, "closed form"),
        (Mixture(Gaussian(), 2), FAITHFUL[:12], {}, "enumeration"),
        (Mixture(Gaussian(), 2), FAITHFUL, {}, NONE),
        (Mixture(Gaussian(), 2), FAITHFUL, {"labels": FAITHFUL.waiting > 70}, "closed form"),
        (Mixture(Gaussian(), 1), table("airquality"), {}, NONE),
        (Mixture(Gaussian("diag"), 1), table("airquality"), {}, "closed form"),
        (Mixture(Poisson(), 2), COUNTS, {}, "count recursion"),
        (Mixture(Poisson(), 5), COUNTS, {}, NONE),
        (Mixture(Poisson(), 2, fixed={"rates": [15, 26]}), COUNTS, {}, "quadrature"),
        (Mixture(emvb.Gamma(), 1), COUNTS, {}, "quadrature"),
        (HMM(Poisson(), 2), COUNTS[:14], {}, "enumeration"),
        (HMM(Poisson(), 3), COUNTS, {}, NONE),
        (
            HMM(Poisson(), 2, fixed={"initial": 0.5, "transitions": 0.5, "rates": 9}),
            COUNTS,
            {},
            "forward-backward",
        ),
    ],
)
def test_the_route_to_the_posterior_follows_structure_and_size(model, data, roles, route):
    verdict = emvb.explain(model, data, **roles).posterior
    assert (verdict.route, verdict.tractable) == (route, route != NONE)


@pytest.mark.parametrize("case", EVERY, ids=str)
@pytest.mark.parametrize(
    ("kind", "route"), [("mixture", "enumeration"), ("hmm", "forward-backward")]
)
def test_the_labels_are_always_tractable_and_the_advice_can_be_followed(case, kind, route):
    explanation = emvb.explain(case.model(kind), case.data(kind, missing=0.1))
    record = json.loads(json.dumps(explanation.to_dict(), allow_nan=False))
    assert (record["latent"]["tractable"], record["latent"]["route"]) == (True, route)
    assert record["recommended"] == ["em", "vb" if case.has_vb else "advi", "nuts"]
    assert set(record["unavailable"]) - {"least-squares", "vem", "mcem"} == (
        set() if case.has_vb else {"vb"}
    )
    assert route in repr(explanation)


def test_costs_grow_linearly_for_the_labels_and_exponentially_for_the_posterior():
    case = CASES["gaussian-full"]
    few, many = (emvb.explain(case.model(), case.data(n=n)) for n in (25, 50))
    assert many.latent.log10_operations - few.latent.log10_operations == pytest.approx(np.log10(2))
    gap = many.posterior.log10_operations - few.posterior.log10_operations
    assert 10**gap == pytest.approx(2**25, rel=1e-3)


@pytest.mark.parametrize(
    ("fixed", "linked"),
    [({"rates": 9}, True), ({"transitions": 0.2}, True), ({"transitions": 0.2, "rates": 9}, False)],
)
def test_only_a_block_that_every_row_shares_links_all_the_labels(fixed, linked):
    reason = emvb.explain(HMM(Poisson(), 5, fixed=fixed), COUNTS[:5]).posterior.reason
    assert "integrating out" in reason
    assert ("every label to every other" in reason) is linked
