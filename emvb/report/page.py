"""A page as a list of sections, and its rendering to HTML that needs no other file."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.axes import Axes

from emvb.data.atomic import replacing
from emvb.errors import InputError
from emvb.report.plots import style
from emvb.report.results import Verdict
from emvb.report.words import sentence
from emvb.tables import Grid


@dataclass(frozen=True)
class Plot:
    """One panel. `draw` fills its axes, and `description` is for those who cannot see it."""

    description: str
    draw: Callable[[Axes], object]
    size: tuple[float, float] = style.PANEL

    @property
    def is_wide(self) -> bool:
        return self.size[0] > style.PANEL[0]

    def svg(self) -> Markup:
        with style.styled():
            figure, axes = style.panel(self.size)
            self.draw(axes)
            return Markup(style.svg(figure, self.description))


@dataclass(frozen=True)
class Gallery:
    """Panels that flow to fit the screen, under one key to the `methods`."""

    plots: Sequence[Plot]
    caption: str
    methods: Sequence[str] = ()


@dataclass(frozen=True)
class Link:
    text: str
    target: str


#: A string is a paragraph, and always plain text.
type Block = str | Grid | Gallery | Verdict | Link


@dataclass(frozen=True)
class Section:
    anchor: str
    title: str
    blocks: Sequence[Block]


def render(title: str, subtitle: str, sections: Sequence[Section]) -> str:
    template = _environment().get_template("page.html")
    return template.render(title=title, subtitle=subtitle, sections=sections)


def save(folder: str | PathLike[str], record: dict[str, Any], page: Callable[[], str]) -> Path:
    """Write results.json and then index.html, whose path is returned. Other files are untouched.

    The numbers go first, so that they survive whatever happens while the page is drawn.
    """
    root = Path(folder).expanduser()
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from error
    _write(root / "results.json", json.dumps(record, indent=1, allow_nan=False) + "\n")
    return _write(root / "index.html", page())


def _write(path: Path, text: str) -> Path:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace")
    return path


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("emvb.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"kind": lambda block: type(block).__name__, "sentence": sentence}
    environment.globals["looks"] = style.LOOKS
    return environment
