"""Families from the keys of a spec file. Keys never run code."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from emvb import families
from emvb.data.columns import suggestion
from emvb.errors import InputError
from emvb.families.base import Family

FAMILIES: dict[str, type[Family]] = {
    family.name: family
    for family in (
        families.Gaussian,
        families.StudentT,
        families.LogNormal,
        families.Gamma,
        families.Exponential,
        families.Poisson,
        families.NegativeBinomial,
        families.Bernoulli,
        families.Binomial,
        families.Categorical,
        families.Multinomial,
        families.Product,
    )
}
ROLE_KEYS = ("columns", "weights", "sequence", "labels")
_OTHER_KEYS = ("model", "prior", "fixed", "points", *ROLE_KEYS)


def family_from_keys(keys: dict[str, Any]) -> Family:
    name = keys.pop("family", "product" if "parts" in keys else "gaussian")
    if isinstance(name, str) and name.startswith("scipy:"):
        refuse_unknown(keys, f"the {name} family", ["constants"])
        constants = keys.get("constants", {})
        if not isinstance(constants, Mapping):
            raise InputError("constants must be a table of numbers")
        return families.from_scipy(name.removeprefix("scipy:"), **constants)
    kind = choose("family", name, FAMILIES)
    refuse_unknown(keys, f"the {kind.name} family", _arguments(kind))
    return _product(keys.get("parts")) if kind is families.Product else kind(**keys)


def _product(tables: Any) -> Family:
    if not isinstance(tables, list) or not all(
        isinstance(t, dict) and "columns" in t for t in tables
    ):
        raise InputError("a product needs [[parts]] tables, each with `family` and `columns`")
    tables = [dict(table) for table in tables]
    names = tuple(table.pop("name") for table in tables if "name" in table)
    parts = [
        (column_names("columns", table.pop("columns")), family_from_keys(table)) for table in tables
    ]
    return families.Product(parts, names=names)


def _arguments(kind: type) -> list[str]:
    return [field.name for field in fields(kind) if field.init and field.compare]


def choose[T](key: str, name: Any, choices: Mapping[str, T]) -> T:
    # Spellings such as lognormal, log_normal and k-means all count.
    def letters(text: Any) -> str:
        return "".join(filter(str.isalnum, str(text).lower()))

    for known, choice in choices.items():
        if letters(known) == letters(name):
            return choice
    raise InputError(f"there is no {key} {name!r}{suggestion(str(name), list(choices))}")


def column_names(key: str, value: Any) -> Any:
    """One column's name or, for `columns`, a tuple of them."""
    if isinstance(value, str):
        return (value,) if key == "columns" else value
    if (
        key == "columns"
        and isinstance(value, list | tuple)
        and all(isinstance(v, str) for v in value)
    ):
        return tuple(value)
    raise InputError(
        f"{key} must name {'columns' if key == 'columns' else 'a column'}, not be {value!r}"
    )


def refuse_unknown(keys: Mapping[str, Any], owner: str, allowed: list[str]) -> None:
    for key in keys:
        if key not in allowed:
            known = list(dict.fromkeys([*allowed, *_OTHER_KEYS]))
            raise InputError(f"the key {key!r} means nothing for {owner}{suggestion(key, known)}")
