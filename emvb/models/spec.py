"""Specs as plain keys, from a TOML file, command-line flags or a saved fit. Keys never run code."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pkgutil import resolve_name
from typing import Any

from emvb.errors import InputError, require_named, require_path
from emvb.families import Family
from emvb.families.keys import ROLE_KEYS, choose, column_names
from emvb.models.base import Model

#: Each model's class, which is imported only when it is used.
MODELS = {
    "mixture": "emvb:Mixture",
    "kmeans": "emvb:KMeans",
    "hmm": "emvb:HMM",
    "regression": "emvb:Regression",
    "ppca": "emvb:PPCA",
    "factor-analysis": "emvb:FactorAnalysis",
    "local-level": "emvb:LocalLevel",
    "state-space": "emvb:StateSpace",
    "mixed": "emvb:Mixed",
    "irt": "emvb:IRT",
    "factorial-hmm": "emvb:FactorialHMM",
    "lda": "emvb:LDA",
    "pymc": "emvb.models.described:Described",
}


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
        kind = resolve_name(choose("model", keys.pop("model", "mixture"), MODELS))
        roles = {key: column_names(key, keys.pop(key)) for key in ROLE_KEYS if key in keys}
        return cls(kind.from_keys(keys, family), **roles)

    @property
    def roles(self) -> dict[str, Any]:
        """The columns' roles, as `Model.read` takes them."""
        return {key: getattr(self, key) for key in ROLE_KEYS if getattr(self, key) is not None}


def read_keys(path: str | PathLike[str]) -> dict[str, Any]:
    """The keys of a TOML spec file."""
    try:
        return tomllib.loads(require_path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the spec file {path}: {error.strerror}") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"the spec file {path} is not valid UTF-8 TOML: {error}") from error
