"""Numbers and lists as they read in a sentence or a table's cell."""

import math
from collections.abc import Iterable, Iterator, Mapping

from emvb.tables import number


def listed(names: Iterable[str], conjunction: str = "and") -> str:
    """Such as "em, vb and advi"."""
    *others, last = names
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def grouped(reasons: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each distinct reason, after the `listed` names that have it."""
    for reason in dict.fromkeys(reasons.values()):
        yield listed(name for name, own in reasons.items() if own == reason), reason


def sentence(text: str) -> str:
    """A note with a full stop. It keeps its case, since it may begin with a name."""
    return text if text.endswith(".") else f"{text}."


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else f"{100 * share:.1g}%"


def rounded(value: float, sd: float) -> str:
    """A value to the second significant digit of its sd, so that the two end at the same place."""
    if not (1e-6 < sd < 1e6 and abs(value) < 1e12):
        return number(value, sd)
    places = 1 - math.floor(math.log10(float(f"{sd:.2g}")))
    return f"{value:z,.{max(places, 0)}f}"


def greek(formula: str) -> str:
    return formula.replace("theta", "θ")


def shortened(name: str, width: int = 40) -> str:
    """A user's name for something, on one line and cut in the middle to fit a plot."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    half = (width - 1) // 2
    return name if len(name) <= width else f"{name[:half]}…{name[-half:]}"
