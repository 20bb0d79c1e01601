from pathlib import Path

import pytest

import emvb

STUDIES = Path(__file__).parents[2] / "experiments" / "studies"


@pytest.fixture
def study(tmp_path):
    """Runs a study's quick form, and checks that its page is whole."""

    def run(name):
        results = emvb.run(STUDIES / f"{name}.py", tmp_path, quick=True, workers=0)
        assert results.ok, results
        page = results.page.read_text("utf-8")
        assert all(part in page for part in ("**Question.**", "**Ground truth.**", " ± ", ".png)"))
        assert results.findings
        assert "nan" not in " ".join(results.findings).split()
        return results

    return run
