import pytest


@pytest.mark.slow
def test_the_line_falls_where_theory_puts_it(study):
    tables = study("tractability_map").tables
    wider, losses = tables["wider"], tables["losses"]
    refused = set(wider.loc[~wider["tractable"].astype(bool), "model"])
    assert refused == {"logistic mixed", "crossed logistic", "factorial HMM", "LDA"}
    routes = wider.groupby("model")["route"].first()
    assert list(routes[["mixture", "HMM", "PPCA", "state space", "IRT", "LDA"]]) == [
        "enumeration",
        "forward-backward",
        "closed form",
        "Kalman smoother",
        "quadrature",
        "count recursion",
    ]

    assert (losses["tractable"] == (losses["side"] == "near")).all()
    near = losses[losses["side"] == "near"].set_index(["method", "case"]).sort_index()
    assert (near.loc["vem", "KL"] > 0).all()
    assert (near["shortfall"] > -1e-3).all()
    topics = near["shortfall"].xs("LDA: topics' breadth", level="case")
    assert topics["mcem"].max() < topics["vem"].min() / 10
