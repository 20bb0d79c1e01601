"""A digest of all that a function's result can depend on, so that a stale cell is never reused.

The user's code is followed through its globals, closures and defaults, and data count by value.
Comments, line numbers and code that the function cannot reach do not count. An installed library
counts by its version, and emvb by its source.
"""

import copyreg
import dis
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_PACKAGE = Path(__file__).resolve().parents[1]
_LIBRARIES = [
    Path(folder).resolve()
    for folder in (
        str(_PACKAGE),
        str(site.getusersitepackages()),
        *site.getsitepackages(),
        *map(sysconfig.get_path, ["stdlib", "platstdlib"]),
    )
]
#: Attributes that say where a class or module was written, or how Python looks after it.
_INCIDENTAL = {
    *("__builtins__", "__cached__", "__dict__", "__file__", "__firstlineno__", "__loader__"),
    *("__module__", "__path__", "__slotnames__", "__spec__", "__warningregistry__", "__weakref__"),
}


@cache
def is_installed(file: str) -> bool:
    """Whether a file belongs to Python, to a library or to emvb, and not to the user."""
    path = Path(file).resolve()
    return file.startswith("<frozen") or any(path.is_relative_to(root) for root in _LIBRARIES)


@cache
def emvb_digest() -> str:
    """emvb's own source and data, which an editable install changes under one version number."""
    digest = blake2b(digest_size=16)
    for path in sorted(_PACKAGE.rglob("*")):
        if path.suffix in (".py", ".csv"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


class Fingerprints:
    """Digests of values. `texts` gathers the strings and paths met, since some may name files."""

    def __init__(self) -> None:
        self.texts: set[str] = set()
        # Each object is kept with its digest, or a later one could be given its id.
        self._known: dict[int, tuple[Any, bytes]] = {}

    def of(self, value: Any) -> bytes:
        if isinstance(value, str | PurePath):
            self.texts.add(str(value))
        if type(value) in (str, int, float, complex, bool, type(None)):
            return _hash(ascii(value).encode())
        if type(value) is bytes:
            return _hash(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, b"met on the way here"
            parts = [type(value).__name__, *self._parts(value)]
            self._known[id(value)] = value, _hash(b"".join(map(self.of, parts)))
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple):
            return list(value)
        if type(value) is dict:
            return [*value, *value.values()]
        if isinstance(value, Set):
            return sorted(map(self.of, value))
        if isinstance(value, np.ndarray) and type(value).__module__ == "numpy":
            if value.dtype.hasobject:
                return [value.tolist()]
            return [str(value.dtype), value.shape, value.tobytes()]
        if isinstance(value, CodeType):
            names = value.co_names, value.co_varnames, value.co_freevars
            return [value.co_code, value.co_consts, value.co_exceptiontable, *names]
        if isinstance(value, FunctionType):
            return _function(value)
        if isinstance(value, ModuleType | type):
            return _namespace(value)
        return _instance(value)


def _hash(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()


def _function(function: FunctionType) -> list[Any]:
    closure = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # A variable that has not been assigned yet.
            closure.append(cell.cell_contents)
    code, scope = function.__code__, function.__globals__
    if is_installed(code.co_filename):
        # One that a library made to order may hold the user's function or settings.
        is_public = _is_library(function.__module__) and "<locals>" not in function.__qualname__
        return [function.__qualname__, _version(scope["__name__"]), [] if is_public else closure]
    used = {name: scope[name] for name in _names(code) if name in scope}
    return [code, used, closure, function.__defaults__, function.__kwdefaults__]


def _names(code: CodeType) -> Iterator[str]:
    """The globals that the code reads."""
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in loads)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _namespace(value: ModuleType | type) -> list[Any]:
    module = value.__module__ if isinstance(value, type) else value.__name__
    if _is_library(module):
        return [value.__name__, _version(module)]
    own = {key: item for key, item in vars(value).items() if key not in _INCIDENTAL}
    return [own, getattr(value, "__bases__", ())]


def _is_library(module: str | None) -> bool:
    name = str(module).partition(".")[0]
    package = getattr(sys.modules.get(name), "__dict__", {})
    file = package.get("__file__") or next(iter(package.get("__path__", ())), None)
    return is_installed(file) if file else name in sys.stdlib_module_names


def _version(module: str) -> list[str]:
    package = sys.modules.get(module.partition(".")[0])
    return [module, str(getattr(package, "__dict__", {}).get("__version__"))]


def _instance(value: Any) -> list[Any]:
    kind = type(value)
    if (kind.__module__, kind.__name__) == ("emvb.results.record", "Timings"):
        return []  # A fit is the same fit however long it took.
    if isinstance(value, property):
        return [value.fget, value.fset]
    if callable(value) and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]  # Cached, compiled or static functions.
    if isinstance(value, classmethod):
        return [value.__func__]
    try:
        reduce = copyreg.dispatch_table.get(kind)
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError):
        return [dict(value)] if isinstance(value, Mapping) else [kind]
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]
