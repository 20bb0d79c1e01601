"""Experiments from files. A Python file is run; a TOML file only names things."""

import sys
import traceback
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from emvb.errors import InputError, describe, require_keywords, require_named, require_path
from emvb.runner.experiment import Experiment
from emvb.runner.fingerprint import is_installed
from emvb.runner.worker import importing_from

_MODULE = "__experiment__"
_WORDS = ("title", "question", "truth", "name")
_TABLES = ("models", "data", "simulators")
_SETTINGS = ("methods", "sizes", "replicates", "folds", "options", "quick")


def load(source: Any) -> Experiment:
    path = require_path(source)
    if path.suffix not in (".py", ".toml"):
        raise InputError(f"an experiment is a .py or a .toml file, and {path} is neither")
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    experiment = _from_python(path.resolve()) if path.suffix == ".py" else _from_toml(path)
    experiment.name, experiment.folder = experiment.name or path.stem, path.resolve().parent
    return experiment


def _from_python(path: Path) -> Experiment:
    module, before = ModuleType(_MODULE), set(sys.modules)
    module.__file__, sys.modules[_MODULE] = str(path), module
    try:
        with importing_from(path.parent), redirect_stdout(sys.stderr):
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise InputError(f"{path.name}{''.join(lines[-1:])}: {describe(error)}") from error
    finally:
        # Once forgotten, the file and its neighbours travel by value and are reloaded next time.
        for name in set(sys.modules) - before:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if file and Path(file).is_relative_to(path.parent) and not is_installed(file):
                del sys.modules[name]
    found = [value for value in vars(module).values() if isinstance(value, Experiment)]
    chosen = vars(module).get("experiment", found[0] if len(found) == 1 else None)
    if not isinstance(chosen, Experiment):
        raise InputError(f"{path.name} must define one: experiment = emvb.Experiment(...)")
    return chosen


def _from_toml(path: Path) -> Experiment:
    from emvb.models.spec import Spec, read_keys

    keys = read_keys(path)
    require_keywords(keys, (*_WORDS, *_TABLES, *_SETTINGS))
    readers: list[Any] = [Spec.from_keys, lambda table: _data(table, path.parent), _simulator]
    read: dict[str, dict[str, Any]] = {kind: {} for kind in _TABLES}
    for kind, reader in zip(_TABLES, readers, strict=True):
        for name, table in require_named(kind, keys.get(kind, {})).items():
            try:
                read[kind][name] = reader(require_named("it", table))
            except InputError as error:
                raise InputError(f"{path.name}, [{kind}.{name}]: {error}") from error
    if both := read["data"].keys() & read["simulators"].keys():
        raise InputError(f"{min(both)!r} names both data and a simulator; rename one")
    words = {"title": path.stem} | {key: keys[key] for key in _WORDS if key in keys}
    settings = {key: keys[key] for key in _SETTINGS if key in keys}
    sources = read["data"] | read["simulators"]
    return Experiment(**words).fits(models=read["models"], data=sources, **settings)


def _data(table: Mapping[str, Any], folder: Path) -> Any:
    from emvb import datasets
    from emvb.data import read_table

    reading = ("delimiter", "decimal", "header", "skip", "sheet", "encoding", "na")
    require_keywords(table, ("file", "dataset", *reading))
    if ("file" in table) == ("dataset" in table):
        raise InputError("give either a `file` or the name of a bundled `dataset`")
    path = (
        folder / require_path(table["file"]) if "file" in table else datasets.path(table["dataset"])
    )
    return read_table(path, **{key: table[key] for key in reading if key in table})


def _simulator(table: Mapping[str, Any]) -> Any:
    from emvb.models.spec import Spec
    from emvb.runner.fits import Simulator

    keys = dict(table)
    parameters = keys.pop("parameters", None)
    simulator = Simulator(Spec.from_keys(keys).model, parameters)
    simulator(10, seed=0)  # Once here, so that a mistake is one message and not one for each cell.
    return simulator
