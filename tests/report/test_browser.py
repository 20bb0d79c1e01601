"""The report as a reader gets it, in the system's Chromium."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import emvb
from emvb.report.sections import SECTIONS

HOSTILE = ["<script>alert(1)</script>", '_$x^$ "&amp;" 日本']
PHONE, DESKTOP = 360, 1200


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if (executable := next(found, None)) is None:
        pytest.skip("no chromium on PATH; install the system's package to test in a browser")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable)


@pytest.fixture
def visit(browser):
    """Opens a file, and afterwards checks that the page only ever asked for pages on disk."""
    page, complaints = browser.new_page(), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda r: r.is_navigation_request() or complaints.append(r.url))

    def open_file(path, width):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("script").count() == 0
        return page

    yield open_file
    page.close()
    assert complaints == []


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo")
    return out, emvb.demo.run(out)


def test_the_landing_page_gives_both_verdicts_and_leads_to_the_reports(visit, demo):
    out, comparisons = demo
    page = visit(out / "index.html", PHONE)
    headlines = [found.verdict.headline for found in comparisons.values()]
    assert page.locator(".headline").all_inner_texts() == headlines
    assert list(json.loads((out / "results.json").read_text())) == ["heights", "faithful"]
    page.get_by_role("link", name="Old Faithful").click()
    assert page.locator("h1").inner_text() == "Old Faithful"


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
def test_every_section_and_plot_is_visible(visit, demo, width):
    page = visit(demo[0] / "faithful" / "index.html", width)
    assert page.locator("section").first.get_attribute("id") == "verdict"
    for anchor in {anchor for anchor, _, _ in SECTIONS} - {"states", "fit", "e-steps"}:
        assert page.locator(f"section#{anchor}").is_visible()
    widths = page.eval_on_selector_all(".panels svg", "all => all.map(svg => svg.clientWidth)")
    assert len(widths) >= 10
    assert 300 < min(widths) <= max(widths) < width
    ids = page.eval_on_selector_all("[id]", "all => all.map(element => element.id)")
    assert len(ids) == len(set(ids))


@pytest.mark.filterwarnings("ignore::emvb.EmvbWarning")
def test_column_names_stay_text_in_tables_and_plots(visit, tmp_path):
    rng = np.random.default_rng(0)
    series = rng.normal(size=(120, 2)) + 5 * (np.arange(120) // 20 % 2)[:, None]
    data = pd.DataFrame(series, columns=HOSTILE)
    found = emvb.compare(emvb.HMM(emvb.Gaussian(), k=2), data, "em,vb", folds=2)
    page = visit(found.save_report(tmp_path), PHONE)
    assert page.locator("#states").is_visible()
    for name in HOSTILE:
        assert name in page.locator("#estimates table").inner_text()
        assert name in page.locator("#densities svg text").all_text_contents()
    page.set_content(found._repr_html_())
    assert HOSTILE[0] in page.locator("table").last.inner_text()
