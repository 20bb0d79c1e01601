"""`emvb run`: experiments, from their files to a folder of reports."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from emvb.cli import options
from emvb.cli.console import INTERRUPTED, say
from emvb.cli.options import PATH, option


@click.command()
@click.argument("experiments", metavar="EXPERIMENT...", nargs=-1, required=True, type=PATH)
@option("--out", type=PATH, default="emvb-results", show_default=True, help="The results' folder.")
@option("--quick", is_flag=True, help="Run each experiment's smaller grid.")
@option("--workers", type=int, help="How many processes; 0 for this one.  [default: one a core]")
@option("--scheduler", metavar="ADDRESS", help="A Dask scheduler, whose workers are used instead.")
@options.run
@options.as_json
def run(
    experiments: tuple[Path, ...], out: Path, as_json: bool, threads: int | None, **settings: Any
) -> None:
    """Run experiments, and write a table, figures and a report for each.

    An EXPERIMENT is a Python file, which is run, or a TOML file. Cells already finished in the
    folder are reused. --threads stands for --workers. The status is 1 if any cell failed.
    """
    from emvb.runner import run_all

    if settings["workers"] is None and not settings["scheduler"]:
        settings["workers"] = threads
    finished = []
    try:
        for results in run_all(experiments, out, progress=True, **settings):
            finished.append(results)
            if not as_json:
                click.echo(f"{results!r}\n")
    except KeyboardInterrupt:
        say("Interrupted. Finished cells are kept, and the same command does the rest.")
        sys.exit(INTERRUPTED)
    if as_json:
        record = {"experiments": [results.to_dict() for results in finished]}
        click.echo(json.dumps(record, allow_nan=False))
    if not all(results.ok for results in finished):
        sys.exit(1)
