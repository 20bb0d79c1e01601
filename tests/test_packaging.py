"""The package as it is installed: outside the checkout, with only its declared dependencies."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = (path for path in (ROOT / "emvb").rglob("*") if path.is_file())
    needed = {
        path.relative_to(ROOT).as_posix() for path in files if "__pycache__" not in path.parts
    }
    assert needed <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_in_a_clean_environment(source, wheel, tmp_path):
    scripts = tmp_path / "env" / "bin"
    run(sys.executable, "-m", "venv", scripts.parent)
    run(scripts / "pip", "install", "-q", wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    run(scripts / "emvb", "demo", cwd=tmp_path)
    results = json.loads((tmp_path / "emvb-demo" / "results.json").read_text())
    assert {fit["status"] for case in results.values() for fit in case["fits"].values()} == {
        "converged"
    }
    assert (tmp_path / "emvb-demo" / "faithful" / "index.html").is_file()
