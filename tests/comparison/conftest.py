import pytest

from emvb.comparison import plan


@pytest.fixture(autouse=True)
def no_bootstrap(request, monkeypatch):
    """The bootstrap is most of a small comparison's time, so only the tests of it run it."""
    if "bootstrap" not in request.node.name:
        monkeypatch.setattr(plan, "REPLICATES", 0)
