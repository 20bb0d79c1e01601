"""The flags that commands share, and how they become a spec and a table."""

import csv
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from emvb.errors import InputError

if TYPE_CHECKING:
    from emvb.data.scan import Scan
    from emvb.models import Spec

type Flags = dict[str, Any]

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
    option("--restarts", type=int, help="How many starts race.  [default: up to 30]"),
    option("--max-iter", type=int, help="The most steps in one run.  [default: 10000]"),
    option("--tol", type=float, help="The remaining gain, in nats, at which to stop."),
    option("--budget", type=float, help="The most seconds of one core for ADVI or mcem."),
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
model = together(
    click.argument("data", type=PATH, required=False),
    option("--spec", type=PATH, help="A TOML file with any of the keys below. Flags override it."),
    option(
        "--model",
        help="mixture, kmeans, hmm, regression, ppca, factor-analysis, local-level, state-space, "
        "mixed, irt, factorial-hmm or lda.  [default: mixture]",
    ),
    option("--pymc", metavar="FILE.py:NAME", help="Run that file, and use its PyMC model."),
    option("--latent", help="With --pymc: the latent variables, separated by commas."),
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

_PLAIN_KEYS: tuple[str, ...] = (
    "model",
    "family",
    "k",
    "covariance",
    "trials",
    "weights",
    "sequence",
    "labels",
)
_PLAIN_KEYS += ("formula", "chains", "precisions", "kernel", "width", "discrimination")


def given(flags: Flags, *names: str) -> Flags:
    """Those of the named flags that the user set."""
    return {name: flags[name] for name in names if flags.get(name) not in (None, ())}


def fit_options(flags: Flags) -> Flags:
    return given(flags, "seed", "threads", "restarts", "max_iter", "tol", "budget", "accelerate")


def spec_keys(flags: Flags) -> Flags:
    """The spec file's keys, with the flags laid over them."""
    from emvb.models.spec import read_keys

    keys = read_keys(flags["spec"]) if flags["spec"] else {}
    keys |= given(flags, *_PLAIN_KEYS)
    keys |= {key: _value(text) for key, text in (_pair("set", pair) for pair in flags["other"])}
    keys |= {key: _value(text) for key, text in given(flags, "trials").items()}
    keys |= {name: listed(text) for name, text in given(flags, "columns", "points").items()}
    for name, pairs in given(flags, "prior", "fixed").items():
        stated = keys.get(name)
        own = {key: _numbers(name, text) for key, text in (_pair(name, pair) for pair in pairs)}
        keys[name] = (stated if isinstance(stated, dict) else {}) | own
    if flags["part"]:
        parts = (_pair("part", pair) for pair in flags["part"])
        keys["parts"] = [{"family": family, "columns": listed(names)} for family, names in parts]
    return keys


def read_spec(flags: Flags) -> "Spec":
    from emvb.models import Spec

    keys = spec_keys(flags)
    if flags["pymc"]:
        from emvb.ppl.user import from_file

        if keys or flags["data"]:
            raise InputError("a PyMC model holds its own data and structure; give --pymc alone")
        return Spec(from_file(flags["pymc"], latent=listed(flags["latent"] or "")))
    if flags["latent"]:
        raise InputError("--latent goes with --pymc")
    if isinstance(keys.get("k"), str) and keys["k"].strip().isdecimal():
        keys["k"] = int(keys["k"])
    return Spec.from_keys(keys)


def read_data(flags: Flags) -> "Scan | None":
    from emvb.data import scan_table

    if flags["data"] is None:
        if flags["pymc"]:
            return None
        raise click.UsageError("Missing argument 'DATA'.")
    names = ("delimiter", "decimal", "header", "skip", "sheet", "encoding", "na")
    return scan_table(flags["data"], **given(flags, *names))


def listed(text: str) -> list[str]:
    """Names between commas. One that holds a comma goes in double quotes."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]


def sizes(value: Any) -> Any:
    """The values of k in text such as 1..6 or 2,4,8. A spec file's list stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        ends = [[int(end) for end in piece.split("..", 1)] for piece in listed(value)]
    except ValueError:
        raise InputError(f"-k must be such as 3, 1..6 or 2,4,8, not {value!r}") from None
    return (k for pair in ends for k in range(pair[0], pair[-1] + 1))


def _pair(flag: str, text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--{flag} needs a name and a value with = between them, not {text!r}")
    return key.strip(), value


def _value(text: str) -> Any:
    """A flag's text as a spec file would hold it: a number, a list, true or false, or else text."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _numbers(flag: str, text: str) -> Any:
    """A number, numbers between commas, or nested [lists] of them."""
    try:
        values = tomllib.loads(f"values = [{text}]")["values"]
    except tomllib.TOMLDecodeError:
        raise InputError(
            f"--{flag} needs numbers, such as 0.5 or [[1, 0], [0, 1]], not {text!r}"
        ) from None
    return values[0] if len(values) == 1 else values
