"""Specs as plain keys, from a TOML file, command-line flags or a saved fit. Keys never run code."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from os import PathLike
from typing import Any

from emvb import families
from emvb.data.columns import suggestion
from emvb.errors import InputError, require_named, require_path
from emvb.families import Family
from emvb.models.base import Model
from emvb.models.hmm import HMM
from emvb.models.mixture import KMeans, Mixture

MODELS: dict[str, type[Model]] = {model.name: model for model in (Mixture, KMeans, HMM)}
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
_MODEL_KEYS = ("k", "prior", "fixed", "points")
_ROLE_KEYS = ("columns", "weights", "sequence", "labels")


@dataclass(frozen=True)
class Spec:
    """A model, and the names of the columns that it reads. It can stand wherever a model can."""

    model: Model
    columns: tuple[str, ...] | None = None
    weights: str | None = None
    sequence: str | None = None
    labels: str | None = None

    @classmethod
    def from_toml(cls, path: str | PathLike[str]) -> "Spec":
        return cls.from_keys(read_keys(path))

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], family: Family | None = None) -> "Spec":
        """Build a spec from a spec file's keys, and a family if they cannot describe it."""
        keys = dict(require_named("a spec", keys))
        kind = _choose("model", keys.pop("model", "mixture"), MODELS)
        roles = {key: _names(key, keys.pop(key)) for key in _ROLE_KEYS if key in keys}
        own = {key: keys.pop(key) for key in _MODEL_KEYS if key in keys}
        if "k" not in own:
            raise InputError("say how many components there are: -k 2, or k = 2 in the spec file")
        if "family" in _arguments(kind):
            return cls(kind(family or family_from_keys(keys), **own), **roles)
        _refuse_unknown(keys, f"the {kind.name} model", [])
        return cls(kind(**own), **roles)

    @property
    def roles(self) -> dict[str, Any]:
        """The columns' roles, as `Model.read` takes them."""
        return {key: getattr(self, key) for key in _ROLE_KEYS if getattr(self, key) is not None}


def read_keys(path: str | PathLike[str]) -> dict[str, Any]:
    """The keys of a TOML spec file."""
    try:
        return tomllib.loads(require_path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the spec file {path}: {error.strerror}") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"the spec file {path} is not valid UTF-8 TOML: {error}") from error


def family_from_keys(keys: dict[str, Any]) -> Family:
    name = keys.pop("family", "product" if "parts" in keys else "gaussian")
    if isinstance(name, str) and name.startswith("scipy:"):
        _refuse_unknown(keys, f"the {name} family", ["constants"])
        constants = keys.get("constants", {})
        if not isinstance(constants, Mapping):
            raise InputError("constants must be a table of numbers")
        return families.from_scipy(name.removeprefix("scipy:"), **constants)
    kind = _choose("family", name, FAMILIES)
    _refuse_unknown(keys, f"the {kind.name} family", _arguments(kind))
    return _product(keys.get("parts")) if kind is families.Product else kind(**keys)


def _product(tables: Any) -> Family:
    if not isinstance(tables, list) or not all(
        isinstance(t, dict) and "columns" in t for t in tables
    ):
        raise InputError("a product needs [[parts]] tables, each with `family` and `columns`")
    tables = [dict(table) for table in tables]
    names = tuple(table.pop("name") for table in tables if "name" in table)
    parts = [(_names("columns", table.pop("columns")), family_from_keys(table)) for table in tables]
    return families.Product(parts, names=names)


def _arguments(kind: type) -> list[str]:
    return [field.name for field in fields(kind) if field.init and field.compare]


def _choose[T](key: str, name: Any, choices: Mapping[str, T]) -> T:
    # Spellings such as lognormal, log_normal and k-means all count.
    def letters(text: Any) -> str:
        return "".join(filter(str.isalnum, str(text).lower()))

    for known, choice in choices.items():
        if letters(known) == letters(name):
            return choice
    raise InputError(f"there is no {key} {name!r}{suggestion(str(name), list(choices))}")


def _names(key: str, value: Any) -> Any:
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


def _refuse_unknown(keys: Mapping[str, Any], owner: str, allowed: list[str]) -> None:
    for key in keys:
        if key not in allowed:
            known = [*allowed, "model", *_MODEL_KEYS, *_ROLE_KEYS]
            raise InputError(f"the key {key!r} means nothing for {owner}{suggestion(key, known)}")
