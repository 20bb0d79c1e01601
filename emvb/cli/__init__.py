"""The `emvb` command. Each command imports what it needs, so that `--help` starts at once."""

import gc

from emvb.cli.commands import main

__all__ = ["main", "process"]


def process() -> None:
    """`main`, as a process of its own.

    Imports make a great many objects that are never garbage. Searching them, as they are made and
    again at exit, would take a sixth of a small fit's time.
    """
    gc.set_threshold(200_000)
    try:
        main()
    finally:
        gc.freeze()
