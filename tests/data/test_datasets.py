import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from emvb import datasets
from emvb.data import as_data
from emvb.errors import InputError

EXPECTED = {
    "death_notices": (10, ["deaths", "days"], "Hasselblad"),
    "earthquakes": (107, ["count"], "Geological Survey"),
    "faithful": (272, ["eruptions", "waiting"], "Azzalini"),
    "galaxies": (82, ["velocity"], "Postman"),
    "heights": (200, ["height"], "simulated"),
}


@pytest.mark.parametrize("name", datasets.names())
def test_the_file_and_the_frame_agree(name):
    rows, columns, credit = EXPECTED[name]
    data = as_data(datasets.path(name))
    assert (len(data), list(data.columns)) == (rows, columns)
    assert_allclose(data.values, datasets.load(name)[columns], rtol=1e-15)
    assert credit in datasets.describe(name)


def test_heights_follow_their_recipe():
    rng = np.random.default_rng(0)
    male = rng.random(200) < 0.5
    heights = rng.normal(np.where(male, 179, 164), np.where(male, 6.5, 6.0))
    assert_array_equal(datasets.load("heights")["height"], heights.round(1))


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean 'faithful'"):
        datasets.load("faithfull")
