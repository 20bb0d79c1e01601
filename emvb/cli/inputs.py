"""From the values of flags to what the Python interface takes: a spec, a file and options."""

import csv
import tomllib
from typing import TYPE_CHECKING, Any

import click

from emvb.errors import InputError

if TYPE_CHECKING:
    from emvb.data.scan import Scan
    from emvb.models import Spec

type Flags = dict[str, Any]

#: The flags whose values are a spec file's as they stand.
_PLAIN_KEYS = (
    *("model", "family", "k", "covariance", "weights", "sequence", "labels"),
    *("formula", "chains", "precisions", "kernel", "width", "discrimination"),
)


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
        if flags.get("pymc"):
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
