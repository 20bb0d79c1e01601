"""Numbers and lists as they read in a sentence or a table's cell."""

from collections.abc import Iterable


def listed(names: Iterable[str]) -> str:
    """Such as "em, vb and advi"."""
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def sentence(text: str) -> str:
    """A note with a full stop. It keeps its case, since it may begin with a name."""
    return text if text.endswith(".") else f"{text}."


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else f"{100 * share:.1g}%"


def greek(formula: str) -> str:
    return formula.replace("theta", "θ")


def shortened(name: str, width: int = 40) -> str:
    """A user's name for something, on one line and cut in the middle to fit a plot."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    half = (width - 1) // 2
    return name if len(name) <= width else f"{name[:half]}…{name[-half:]}"
