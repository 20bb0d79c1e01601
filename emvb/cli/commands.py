"""The commands. Each reads its input, makes one call to the Python interface, and prints."""

import sys
from pathlib import Path
from typing import Any

import click

import emvb
from emvb.cli import options
from emvb.cli.console import Commands, check_destination, keeping_interrupted, say, show, working
from emvb.cli.inputs import fit_options, given, read_data, read_spec, sizes, spec_keys
from emvb.cli.options import PATH, option
from emvb.cli.run import run as run_experiments


@click.group(
    cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(package_name="emvb")
def main() -> None:
    """EM or variational Bayes? Fit one latent-variable model both ways, and compare.

    DATA is a CSV, TSV, Parquet or Excel file. Bad input exits with status 2, and a degenerate or
    failed fit with status 1.
    """


@main.command()
@option("--out", type=PATH, default="emvb-demo", show_default=True, help="The report's folder.")
@options.run
def demo(out: Path, seed: int, threads: int | None) -> None:
    """Compare the methods on two bundled data sets."""
    from emvb.demo import run

    check_destination(out, folder=True)
    for comparison in run(out, seed, threads, progress=True).values():
        click.echo(f"{comparison!r}\n")
    click.echo(f"Open {(out / 'index.html').resolve()}")


@main.command()
@options.spec_or_pymc
@option(
    "--method",
    default="em",
    show_default=True,
    help="em, map, hard-em, least-squares, mcem, vem, vb, advi, fullrank-advi, stock-advi or "
    "nuts. vem:FAMILY and vb:FAMILY choose the family of q(z).",
)
@option("--out", type=PATH, help="Save the fit, as netCDF.")
@options.search
@option("--init", type=PATH, help="Start from a saved fit.")
@option("--checkpoint", type=PATH, help="Save the best state here every ten seconds.")
@option("--batch", type=int, metavar="ROWS", help="Online EM or stochastic VB, on such batches.")
@option("--grow", is_flag=True, default=None, help="For vb: split one component up to k.")
@option("--trace", is_flag=True, default=None, help="With --json: the bound after each half step.")
@option("--draws", type=int, help="For ADVI and NUTS: how many to keep.  [default: 4000]")
@option(
    "--bootstrap",
    type=click.IntRange(2),
    metavar="REPLICATES",
    help="Add bootstrap standard errors.",
)
@option("--diagnose", is_flag=True, help="For vb and ADVI: add the bounds, the gap and a verdict.")
def fit(method: str, out: Path | None, init: Path | None, **flags: Any) -> None:
    """Fit a model by one method."""
    for path in (out, flags["checkpoint"]):
        check_destination(path, flags["data"], flags["spec"])
    settings = fit_options(flags) | given(flags, "grow", "trace", "draws", "batch", "checkpoint")
    spec, start = read_spec(flags), None if init is None else emvb.load(init)
    with keeping_interrupted(out, flags["checkpoint"]), working(f"Fitting by {method}"):
        result = emvb.fit(spec, read_data(flags), method, init=start, **settings)
        if out:
            result.save(out)
    extras: dict[str, Any] = {}
    if result.usable and flags["bootstrap"] is not None:
        extras["bootstrap"] = emvb.bootstrap(
            result, flags["bootstrap"], seed=flags["seed"], progress=True
        )
    if result.usable and flags["diagnose"]:
        with working("Measuring the bound"):
            extras["diagnosis"] = emvb.diagnose(result, seed=flags["seed"])
    show(result, flags["as_json"], **extras)
    if not result.usable:
        sys.exit(1)


@main.command()
@options.spec_or_pymc
@option("--methods", help="Separated by commas.  [default: those that suit the model]")
@option("--out", type=PATH, help="The report's folder.  [default: emvb-report, unless --json]")
@option("--folds", type=int, help="Held-out folds; 0 for none.  [default: 5]")
@option("--evidence/--no-evidence", default=None, help="Whether to measure the bounds against it.")
@options.search
def compare(methods: str | None, out: Path | None, **flags: Any) -> None:
    """Fit a model by several methods, and write a report."""
    out = out or (None if flags["as_json"] else Path("emvb-report"))
    check_destination(out, folder=True)
    settings = fit_options(flags) | given(flags, "folds", "evidence")
    comparison = emvb.compare(
        read_spec(flags), read_data(flags), methods, progress=True, **settings
    )
    show(comparison, flags["as_json"])
    _write_report(comparison, out)
    if not comparison.usable:
        sys.exit(1)


@main.command()
@options.spec
@option("--out", type=PATH, help="A folder for a report with plots.")
@option("--folds", type=int, help="Held-out folds; 0 for none.  [default: 5]")
@option("--elbo/--no-elbo", default=None, help="Whether to fit each k by VB as well.")
@option("--evidence/--no-evidence", default=None, help="Whether to estimate it for each k.")
@options.search
def select(out: Path | None, **flags: Any) -> None:
    """Compare numbers of components and covariance types."""
    check_destination(out, folder=True)
    keys = spec_keys(flags)
    ks, types = sizes(keys.pop("k", "1..6")), keys.pop("covariance", None)
    settings = fit_options(flags) | given(flags, "folds", "elbo", "evidence")
    spec = emvb.Spec.from_keys(keys | {"k": 1})
    selection = emvb.select(spec, read_data(flags), ks, types, progress=True, **settings)
    show(selection, flags["as_json"])
    _write_report(selection, out)


@main.command()
@options.spec_or_pymc
def explain(**flags: Any) -> None:
    """Say what is tractable, at what cost, and which methods follow."""
    show(emvb.explain(read_spec(flags), read_data(flags)), flags["as_json"])


@main.command()
@options.spec_or_pymc
@option("--method", help="A route to insist on. By default, the best for the model and data.")
@option("--target-se", type=float, help="The standard error at which to stop.  [default: 0.05]")
@option("--budget", type=float, help="The most seconds of one core to spend.  [default: 30]")
@option("--sensitivity/--no-sensitivity", default=None, help="Whether to vary default priors.")
def evidence(**flags: Any) -> None:
    """Compute ln p(x), with its standard error."""
    settings = given(flags, "method", "target_se", "budget", "sensitivity", "seed", "threads")
    with working("Computing the evidence"):
        result = emvb.evidence(read_spec(flags), read_data(flags), **settings)
    show(result, flags["as_json"])


@main.command()
@click.argument("saved", metavar="FIT.nc", type=PATH)
@click.argument("data", type=PATH)
@option("--out", type=PATH, help="The CSV file to write.  [default: standard output]")
@option("--sequence", metavar="COLUMN", help="Each row's sequence.  [default: as in training]")
@options.reading
@options.run
def predict(saved: Path, out: Path | None, **flags: Any) -> None:
    """Write a saved fit's predictions for new rows, such as their components and densities."""
    from emvb.data import write_csv

    check_destination(out, saved, flags["data"])
    settings = given(flags, "sequence", "threads")
    write_csv(
        out or sys.stdout, emvb.load(saved).predictions_in_parts(read_data(flags), **settings)
    )


main.add_command(run_experiments)


def _write_report(result: Any, out: Path | None) -> None:
    if out:
        with working("Writing the report"):
            page = result.save_report(out)
        say(f"\nReport: {page.resolve()}")
