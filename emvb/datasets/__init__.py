"""Small bundled data sets, with their credit."""

from pathlib import Path
from typing import TYPE_CHECKING

from emvb.data.columns import suggestion
from emvb.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["describe", "load", "names", "path"]

_DESCRIPTIONS = {
    "death_notices": (
        "A frequency table over 1,096 days: on how many `days` The Times of London announced "
        "0 to 9 `deaths` of elderly women. Use `days` as the weights. From Hasselblad (1969), by "
        "way of the help page for `squarem` in the R package SQUAREM (GPL, version 2 or later)."
    ),
    "earthquakes": (
        "The worldwide `count` of earthquakes of at least magnitude 7 in each `year` from 1900 to "
        "2006. US Geological Survey figures (US government data), tabulated by Zucchini and "
        "MacDonald (2009, Table 1.1), by way of the Poisson HMM example of hmmlearn (BSD-3-Clause)."
    ),
    "faithful": (
        "272 eruptions of the Old Faithful geyser: their length (`eruptions`) and the time between "
        "them (`waiting`), both in minutes. From Azzalini and Bowman (1990) and Härdle (1991), by "
        "way of `faithful` in the R package datasets (GPL-2 or GPL-3)."
    ),
    "galaxies": (
        "The `velocity` of 82 galaxies, in thousands of km/s. Row 78 reads 26.690, a known "
        "misprint for 26.960 that is left as distributed. From Postman, Huchra and Geller (1986) "
        "and Roeder (1990), by way of `galaxies` in the R package MASS (GPL-2 or GPL-3)."
    ),
    "heights": (
        "The `height` in cm of 200 simulated students whose sex was not recorded: an equal mixture "
        "of N(164, 6.0²) and N(179, 6.5²), rounded to 0.1. Made for emvb with "
        "`rng = numpy.random.default_rng(0)`, `male = rng.random(200) < 0.5` and "
        "`rng.normal(where(male, 179, 164), where(male, 6.5, 6.0))`."
    ),
}


def names() -> tuple[str, ...]:
    """The names of the bundled data sets."""
    return tuple(_DESCRIPTIONS)


def describe(name: str) -> str:
    """What a data set holds, who made it, and the licence of the package that it came from."""
    return _DESCRIPTIONS[_known(name)]


def path(name: str) -> Path:
    """The data set's CSV file."""
    return Path(__file__).with_name(f"{_known(name)}.csv")


def load(name: str) -> "pd.DataFrame":
    """The data set as a pandas frame."""
    import pandas as pd

    return pd.read_csv(path(name))


def _known(name: str) -> str:
    if name not in _DESCRIPTIONS:
        raise InputError(f"there is no data set {name!r}{suggestion(str(name), names())}")
    return name
