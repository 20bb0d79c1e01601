"""The flags that commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)


def together(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


option = click.option
run = together(
    option("--seed", type=int, default=0, show_default=True, help="Fixes every random choice."),
    option("--threads", type=int, help="How many to use. The result does not depend on it."),
)
as_json = option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
search = together(
    option("--restarts", type=int, help="How many starts race.  [default: up to 60]"),
    option("--max-iter", type=int, help="The most steps in one run.  [default: 10000]"),
    option("--tol", type=float, help="The remaining gain, in nats, at which to stop."),
    option(
        "--budget",
        type=float,
        help="The most seconds of one core for ADVI or mcem, or for an evidence.  "
        "[default: 40; 15 in compare; 6 in select]",
    ),
    option("--accelerate/--no-accelerate", default=None, help="Whether to extrapolate."),
)
reading = together(
    option("--delimiter", help="What parts the fields: a character, tab or space."),
    option("--decimal", help="The decimal mark: . or ,"),
    option("--header/--no-header", default=None, help="Whether the first line names the columns."),
    option("--skip", type=int, help="How many lines come before the table."),
    option("--sheet", help="A workbook's sheet, by name or by number from 1."),
    option("--encoding", help="The text encoding.  [default: utf-8]"),
    option("--na", multiple=True, help="Another spelling of a missing value. Repeatable."),
)
spec = together(
    click.argument("data", type=PATH, required=False),
    option("--spec", type=PATH, help="A TOML file with any of the keys below. Flags override it."),
    option(
        "--model",
        help="mixture, kmeans, hmm, regression, ppca, factor-analysis, local-level, state-space, "
        "mixed, irt, factorial-hmm or lda.  [default: mixture]",
    ),
    option("--formula", help="For regression and mixed, such as 'y ~ x + (x | group)'."),
    option("--chains", type=int, help="A factorial HMM's number of chains."),
    option("--precisions", help="For regression: shared, or each for one a weight."),
    option("--kernel", help="For regression: gaussian, for a kernel on each training point."),
    option("--width", type=float, help="That kernel's width."),
    option("--discrimination", help="For irt: each, shared or fixed."),
    option("--set", "other", multiple=True, metavar="KEY=VALUE", help="Any other key. Repeatable."),
    option(
        "--family",
        help="gaussian, student-t, log-normal, gamma, exponential, poisson, negative-binomial, "
        "bernoulli, binomial, categorical, multinomial or scipy:NAME.  [default: gaussian]",
    ),
    option(
        "-k", "--k", "k", help="Components, states, factors or topics; for select, such as 1..6."
    ),
    option("--covariance", help="full, tied, diag or spherical; for select, a list or all."),
    option("--trials", help="The binomial's number of trials; in a mixed model, or their column."),
    option(
        "--part", multiple=True, metavar="FAMILY=COLUMNS", help="Part of a product. Repeatable."
    ),
    option("--columns", help="The observed columns, separated by commas."),
    option("--weights", metavar="COLUMN", help="Each row's frequency."),
    option("--sequence", metavar="COLUMN", help="Each row's sequence or document."),
    option("--labels", metavar="COLUMN", help="Each row's component, where it is known."),
    option("--prior", multiple=True, metavar="KEY=VALUE", help="Such as mean=3,70. Repeatable."),
    option("--fixed", multiple=True, metavar="BLOCK=VALUE", help="A block's value. Repeatable."),
    option("--points", metavar="BLOCKS", help="Blocks that stay points under every method."),
    reading,
    run,
    as_json,
)
spec_or_pymc = together(
    spec,
    option("--pymc", metavar="FILE.py:NAME", help="Run that file, and use its PyMC model."),
    option("--latent", help="With --pymc: the latent variables, separated by commas."),
)
