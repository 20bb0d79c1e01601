import numpy as np
import pytest
from matplotlib.figure import Figure

import emvb
from emvb.report import views

pytestmark = pytest.mark.filterwarnings("ignore::emvb.EmvbWarning")


def drawn(model, data, methods):
    results, panels = emvb.compare(model, data, methods=methods, folds=0, evidence=False), {}
    for gallery in views.section(results):
        for plot in gallery.plots:
            plot.draw(axes := Figure().add_subplot())
            panels[plot.description] = axes
    return results.fits, panels


@pytest.mark.parametrize("k", [1, 3])
def test_factor_plots_show_each_methods_shares(k):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 1)) * np.arange(1, 8) + rng.normal(size=(80, 7))
    x[::9, 2] = np.nan
    fits, panels = drawn(emvb.PPCA(k), x, ["em", "vb"])
    for line, fit in zip(
        panels["Variance explained by each factor"].lines, fits.values(), strict=True
    ):
        np.testing.assert_allclose(line.get_ydata(), 100 * fit.parameters["variance_explained"])


def test_regression_plots_mark_the_kernels_in_use():
    x = np.linspace(-5, 5, 40)
    data = {"x": x, "y": 3 * np.exp(-((x - x[9]) ** 2) / 2) + 0.05 * np.sin(100 * x)}
    _, panels = drawn(emvb.Regression("y ~ x", "each", "gaussian", 1), data, ["em", "vb"])
    assert x[9] in panels["The curve by vb"].lines[-1].get_xdata()


def test_an_aliased_term_keeps_its_place_under_every_method():
    x = np.random.default_rng(0).normal(size=(3, 30))
    data = {"a": x[0], "twin": 2 * x[0], "b": x[1], "y": x[0] + 5 * x[1] + x[2]}
    _, panels = drawn(emvb.Regression("y ~ ."), data, ["least-squares", "em"])
    plain, ridge = (bars.lines[0].get_xdata() for bars in panels["The weights"].containers)
    assert plain[1] == 0
    assert plain[2] == pytest.approx(ridge[2], rel=0.02)
