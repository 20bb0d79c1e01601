import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose, assert_array_equal

from emvb.kernels.simd import EXP_FLOOR, LANES, exp, load, log, padded, store


@njit
def _exp_and_log(x):
    exps, logs = np.empty_like(x), np.empty_like(x)
    for t in range(0, len(x), LANES):
        store(exps, (t,), exp(load(x, (t,))))
        store(logs, (t,), log(load(x, (t,))))
    return exps, logs


def test_exp_is_exact_to_rounding():
    x = np.concatenate([np.linspace(EXP_FLOOR, 700, 80_000), np.linspace(-1, 1, 80_000)])
    assert_allclose(_exp_and_log(x)[0], np.exp(x), rtol=1e-15)


def test_exp_is_zero_below_its_floor_and_keeps_nan():
    x = np.array([0, EXP_FLOOR - 1e-9, -746, -1e5, -1e100, -1e308, -np.inf, np.nan])
    assert_array_equal(_exp_and_log(x)[0], [1, 0, 0, 0, 0, 0, 0, np.nan])


def test_log_is_exact_to_rounding():
    x = np.concatenate([np.geomspace(1e-300, 1e300, 80_000), 1 + np.geomspace(1e-16, 3, 80_000)])
    assert_allclose(_exp_and_log(x)[1], np.log(x), rtol=1e-15)


@pytest.mark.parametrize("size", [1, 7, 8, 9])
@pytest.mark.parametrize("fill", [None, 0])
def test_padding_gives_whole_writable_lanes(size, fill):
    array = np.asfortranarray(np.arange(1.0, 2 * size + 1).reshape(2, size))
    array.flags.writeable = False
    result = padded(array, fill)
    expected = np.pad(array, [(0, 0), (0, -size % LANES)], "edge" if fill is None else "constant")
    assert_array_equal(result, expected)
    assert result.flags.c_contiguous
    assert result.flags.writeable
