import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import arviz as az
import h5netcdf
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import emvb
from emvb import InputError
from emvb.data import netcdf
from emvb.results.storage import FORMAT
from tests.cases import CASES, table


@pytest.fixture(scope="module")
def fit():
    return emvb.fit(emvb.Mixture(emvb.Gaussian(), 2), table("faithful"), "vb")


@pytest.fixture
def path(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


def test_arviz_opens_the_file(fit, path):
    summary = az.summary(az.from_netcdf(path), var_names=["means"], kind="stats", round_to="none")
    assert summary.index[1] == "means[0, waiting]"
    assert_allclose(summary["mean"], fit.parameters["means"].ravel(), rtol=1e-3)
    assert_allclose(summary["sd"], fit.posterior_sd["means"].ravel(), rtol=0.05)


def test_the_file_is_what_xarray_would_have_written(fit, tmp_path):
    stats = {"diverging": np.arange(4000).reshape(2, -1) % 3 == 0}
    (with_stats := replace(fit, sample_stats=stats)).save(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc", engine="h5netcdf") as tree:
        xr.testing.assert_identical(tree, with_stats.to_datatree())
        assert tree["sample_stats"]["diverging"].dtype == bool
    flags = emvb.load(tmp_path / "fit.nc").sample_stats["diverging"]
    assert_array_equal(flags, stats["diverging"], strict=True)


def test_loading_and_saving_import_no_slow_library(path):
    code = f"import emvb, sys; emvb.load({str(path)!r}).save({str(path)!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "h5py" in modules
    assert not {"xarray", "pandas", "scipy.optimize"} & set(modules)


def test_a_failed_save_keeps_the_old_file(fit, path, monkeypatch):
    def fail(target, groups):
        Path(target).write_bytes(b"half a file")
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(netcdf, "write", fail)
    with pytest.raises(InputError, match="No space"):
        fit.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("kept", [0, 100, 5000, -5000])
def test_a_truncated_file(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match="damaged"):
        emvb.load(path)


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [
        ("emvb_format", FORMAT + 1, "newer"),
        ("emvb_format", "one", "damaged"),
        ("emvb_fit", "{}", "damaged"),
        ("emvb_fit", "[1", "damaged"),
    ],
)
def test_an_altered_file(path, attribute, value, cause):
    with h5netcdf.File(path, "a") as file:
        file.attrs[attribute] = value
    with pytest.raises(InputError, match=cause):
        emvb.load(path)


def test_files_that_are_not_fits(tmp_path):
    xr.Dataset({"a": 1}).to_netcdf(tmp_path / "other.nc", engine="h5netcdf")
    with pytest.raises(InputError, match="not a fit"):
        emvb.load(tmp_path / "other.nc")
    with pytest.raises(InputError, match="no such file"):
        emvb.load(tmp_path / "absent.nc")


def test_a_custom_family_must_be_given_again(tmp_path):
    case = CASES["custom"]
    emvb.fit(case.model(prior={}), case.data(n=30), restarts=1).save(tmp_path / "fit.nc")
    with pytest.raises(InputError, match="pass it again"):
        emvb.load(tmp_path / "fit.nc")
    with pytest.raises(InputError, match="not this family's"):
        emvb.load(tmp_path / "fit.nc", emvb.Custom(case.family.log_density, {"loc": "real"}))


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_file_of_every_format_still_loads(version):
    # Two full Gaussians, fitted to Old Faithful by em with `trace=True`.
    fit = emvb.load(Path(__file__).with_name(f"format_{version}.nc"))
    assert fit.score(table("faithful")) == pytest.approx(-1130.26396, abs=1e-5)
    assert fit.trace[-1].log_likelihood == pytest.approx(fit.log_likelihood)
    assert_allclose(fit.standard_errors["weights"], 0.0291, rtol=0.01)


def test_a_saved_fit_holds_no_training_value():
    x = np.random.default_rng(0).normal(size=20)
    stored = emvb.fit(emvb.Mixture(emvb.Gaussian(), 2), x, "vb").to_datatree()["emvb"]
    assert not any(np.isin(x, array.values).any() for array in stored.data_vars.values())
