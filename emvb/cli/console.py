"""What every command does with results, warnings and errors."""

import json
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any

import click

from emvb.errors import EmvbWarning, InputError, Interrupted

INTERRUPTED = 130


class Refusal(click.ClickException):
    exit_code = 2


class Commands(click.Group):
    """Turns bad input into a short message and exit status 2, and each warning into one line."""

    def invoke(self, context: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(errors="backslashreplace")
        with warnings.catch_warnings():
            warnings.simplefilter("default", EmvbWarning)
            warnings.showwarning = lambda message, *_, **__: say(f"Warning: {message}")
            try:
                return super().invoke(context)
            except InputError as error:
                raise Refusal(str(error)) from error
            except MemoryError as error:
                raise Refusal("there is not enough memory; use fewer rows or columns") from error
            except KeyboardInterrupt:
                # Click's own status, 1, would say that a fit had failed.
                say("Interrupted.")
                sys.exit(INTERRUPTED)


@contextmanager
def keeping_interrupted(out: Path | None, checkpoint: Path | None) -> Iterator[None]:
    """On Ctrl-C or SIGTERM, save the best state without overwriting anything, and exit 130."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except Interrupted as stop:
        names = (Path(f"emvb-interrupted{f'-{i}' * (i > 0)}.nc") for i in count())
        path = checkpoint or next(p for p in chain([out] if out else [], names) if not p.exists())
        stop.fit.save(path)
        say(f"Interrupted. The best state so far is in {path}; continue with --init {path}")
        sys.exit(INTERRUPTED)


def say(line: str) -> None:
    """Tell the user something that is not a result."""
    click.echo(line, err=True)


def show(result: Any, as_json: bool, **extras: Any) -> None:
    """Print a result, and any further ones, as tables or as one strict JSON object."""
    extras = {key: extra for key, extra in extras.items() if extra is not None}
    if as_json:
        record = result.to_dict() | {key: extra.to_dict() for key, extra in extras.items()}
        click.echo(json.dumps(record, allow_nan=False))
    else:
        click.echo("\n\n".join(map(repr, [result, *extras.values()])))


@contextmanager
def working(description: str) -> Iterator[None]:
    """A spinner, on a terminal, for work that has no steps to count."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console

    with Console(stderr=True).status(description):
        yield


def check_destination(out: Path | None, *inputs: Path | None, folder: bool = False) -> None:
    """Refuse, before any work is done, a place that cannot be written or holds an input."""
    if out is None:
        return
    if any(each and each.exists() and out.exists() and out.samefile(each) for each in inputs):
        raise InputError(f"writing {out} would overwrite an input; choose another name")
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if folder and not nearest.is_dir():
        raise InputError(f"cannot make the folder {out}: {nearest} is a file")
    if not folder and (out.is_dir() or not out.absolute().parent.is_dir()):
        why = "it is a folder" if out.is_dir() else f"there is no folder {out.parent}"
        raise InputError(f"cannot write {out}: {why}")
