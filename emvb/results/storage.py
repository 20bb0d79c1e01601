"""Fits as ArviZ DataTrees and netCDF files. A file holds only numbers and JSON, never code.

The root's attributes are `emvb_format` and `emvb_fit`, a JSON record. Its groups are `posterior`
and `sample_stats` for ArviZ, and `emvb` for the arrays from which a fit is rebuilt. In format 2
those lie end to end, in one variable for each type of number. In format 1 each has a variable of
its own, and the keys `latents`, `extras`, `bias`, `derived`, `q_family` and `lifted` may be absent.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from emvb import priors
from emvb.arrays import Array
from emvb.data import netcdf
from emvb.data.atomic import replacing
from emvb.data.profile import Profile
from emvb.errors import InputError, require_path
from emvb.families import Family
from emvb.frozen import plain
from emvb.inference.information import Information
from emvb.inference.optimum import Tally
from emvb.models import Spec
from emvb.priors import Beliefs
from emvb.priors.relevance import NormalRows
from emvb.results.bias import Bias
from emvb.results.fit import Fit
from emvb.results.record import Objective, Timings
from emvb.stepwise import HalfStep

if TYPE_CHECKING:
    import xarray as xr

FORMAT = 2

_BELIEFS = {
    kind.__name__: kind
    for kind in (
        priors.Point,
        priors.Dirichlet,
        priors.Beta,
        priors.Gamma,
        priors.InverseGamma,
        priors.MatrixNormal,
        priors.Moments,
        priors.Normal,
        NormalRows,
        priors.ScaledNormal,
        priors.InverseWishart,
    )
}
_SAMPLING = ("chain", "draw")
_SCALARS = ("method", "status", "n", "missing", "iterations", "seed", "diagnostics")
_FIGURES = ("log_likelihood", "elbo", "elbo_se", "inertia")
_TUPLES = ("labelled", "label_names", "notes")
_PROFILE = ("columns", "levels", "mean", "variance", "n")
_ARRAYS = ("counts", "history", "sample_stats")
_AS_THEY_ARE = (*_SCALARS, *_FIGURES, *_TUPLES, *_ARRAYS)
#: VB's posterior is exported as 4,000 draws, or fewer if they would pass this many numbers.
_MOST_EXPORTED = 10_000_000


def to_datatree(fit: Fit) -> "xr.DataTree":
    import xarray as xr

    groups = _groups(fit).items()
    return xr.DataTree.from_dict({k: xr.Dataset(g.variables, g.coords, g.attrs) for k, g in groups})


def save(fit: Fit, path: str | PathLike[str]) -> None:
    groups = _groups(fit)
    with replacing(require_path(path)) as temporary:
        try:
            netcdf.write(temporary, groups)
        except (TypeError, ValueError) as error:
            raise InputError(
                "netCDF cannot hold one of this fit's names or labels, such as a variable called "
                f"`chain` or `draw`; rename it ({error})"
            ) from error


def load(path: str | PathLike[str], family: Family | None = None) -> Fit:
    """Open a saved fit. One with a `Custom` family needs it again, since files hold no code."""
    if not (file := require_path(path)).is_file():
        raise InputError(f"cannot read {path}: there is no such file")
    try:
        root = netcdf.read_attributes(file)
        if (found := np.asarray(root["emvb_format"]).item()) > FORMAT:
            raise InputError(f"{path} has format {found}, newer than this emvb reads; upgrade it")
        record = _restore(json.loads(root["emvb_fit"]), netcdf.read_numbers(file, "emvb"))
        return _rebuild(record, family)
    except InputError:
        raise
    except (AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a fit saved by emvb, or it is damaged") from error


def _groups(fit: Fit) -> dict[str, netcdf.Group]:
    pools = _Pools()
    record = json.dumps(_set_aside(_record(fit), pools), allow_nan=False)
    groups = {
        "/": netcdf.Group(attrs={"emvb_format": FORMAT, "emvb_fit": record}),
        "posterior": _posterior(fit),
        "emvb": pools.group(),
    }
    if fit.sample_stats:
        stats = {name: (_SAMPLING, values) for name, values in fit.sample_stats.items()}
        coords = groups["posterior"].coords
        groups["sample_stats"] = netcdf.Group(stats, {dim: coords[dim] for dim in _SAMPLING})
    return groups


def _posterior(fit: Fit) -> netcdf.Group:
    """Draws of each quantity, or its one estimate, as ArviZ expects them."""
    chains = len(next(iter(fit.sample_stats.values()))) if fit.sample_stats else 1
    count = _MOST_EXPORTED // sum(value.size for value in fit.parameters.values())
    draws = fit.draws(min(4000, max(count, 1)) if fit.method.startswith("vb") else 2**62)
    length = len(next(iter(draws.values()))) // chains
    variables = {
        name: (
            (*_SAMPLING, *fit.joint.quantities[name].dims),
            values.reshape(chains, length, *values.shape[1:]),
        )
        for name, values in draws.items()
    }
    coords = {"chain": np.arange(chains), "draw": np.arange(length)}
    coords |= {dim: np.array(list(labels)) for dim, labels in fit.joint.coords.items()}
    attrs = {"inference_library": "emvb", "inference_library_version": _version()}
    return netcdf.Group(variables, coords, attrs)


@cache
def _version() -> str:
    from importlib.metadata import version

    return version("emvb")


def _members(value: Any) -> dict[str, Any] | None:
    return None if value is None else {f.name: getattr(value, f.name) for f in fields(value)}


def _record(fit: Fit) -> dict[str, Any]:
    record = {name: getattr(fit, name) for name in _AS_THEY_ARE}
    record |= {
        name: _members(getattr(fit, name)) for name in ("objective", "timings", "starts", "q")
    }
    return record | {
        "spec": plain(fit.model.options | fit.spec.roles),
        # Without the quantiles, which are values from the training rows.
        "profile": {name: getattr(fit.profile, name) for name in _PROFILE},
        "prior": fit.prior,
        "information": _members(fit.quick_information),
        "bias": _members(fit.bias),
        "derived": {} if fit.joint.derives_when_loaded else fit.derived,
        "trace": None if fit.trace is None else [_members(step) for step in fit.trace],
        "beliefs": _named_kinds(fit.beliefs),
        "latents": _named_kinds(fit.latents),
        "extras": dict(fit.profile.extras),
        "q_family": fit.q_family,
        "lifted": fit.lifted,
    }


def _named_kinds(beliefs: Beliefs) -> dict[str, Any]:
    return {name: [type(b).__name__, b.arrays] for name, b in beliefs.items()}


def _beliefs(stored: dict[str, Any]) -> Beliefs:
    return {name: _BELIEFS[kind](**arrays) for name, (kind, arrays) in stored.items()}


def _gaussian_q(members: dict[str, Any]) -> Any:
    # Only ADVI has one, and its module imports SciPy's optimisers, which are slow to load.
    from emvb.inference.gaussian_q import GaussianQ

    return GaussianQ(**members)


def _rebuild(record: dict[str, Any], family: Family | None) -> Fit:
    def build(kind: type, name: str) -> Any:
        return None if record.get(name) is None else kind(**record[name])

    if family is None and '"family": "custom"' in json.dumps(record["spec"]):
        raise InputError("this fit has a custom family; pass it again: emvb.load(path, family=...)")
    own = record["profile"]
    levels = {column: tuple(labels) for column, labels in own["levels"].items()}
    record |= {name: tuple(record[name]) for name in _TUPLES}
    fit = Fit(
        spec=Spec.from_keys(record["spec"], family),
        profile=replace(
            Profile.blank(own["columns"], levels),
            mean=own["mean"],
            variance=own["variance"],
            n=own["n"],
            extras=record.get("extras", {}),
        ),
        beliefs=_beliefs(record["beliefs"]),
        latents=_beliefs(record.get("latents", {})),
        q_family=record.get("q_family"),
        lifted=record.get("lifted", False),
        objective=build(Objective, "objective"),
        timings=build(Timings, "timings"),
        starts=build(Tally, "starts"),
        q=record["q"] and _gaussian_q(record["q"]),
        stored_bias=build(Bias, "bias"),
        stored_derived=record.get("derived", {}),
        stored_prior=record["prior"],
        stored_information=build(Information, "information"),
        trace=record["trace"] and [HalfStep(**step) for step in record["trace"]],
        **{name: record[name] for name in _AS_THEY_ARE},
    )
    if set(fit.joint.blocks) != set(fit.beliefs):
        raise InputError(
            f"the saved fit's parameters are {', '.join(fit.beliefs)}, not this family's"
        )
    return fit


@dataclass
class _Pools:
    """Arrays end to end by their type, since a file pays for each variable that it holds."""

    arrays: dict[str, list[Array]] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)

    def add(self, array: Array) -> list[Any]:
        """Keep an array, and say where it is: its type, its start and its shape."""
        kind = array.dtype.name
        start = self.sizes.get(kind, 0)
        self.arrays.setdefault(kind, []).append(array.ravel())
        self.sizes[kind] = start + array.size
        return [kind, start, array.shape]

    def group(self) -> netcdf.Group:
        pools = self.arrays.items()
        return netcdf.Group({k: ([f"{k}_position"], np.concatenate(own)) for k, own in pools})


def _set_aside(value: Any, pools: _Pools) -> Any:
    """A record as JSON, with a reference in place of each array or non-finite number."""
    if isinstance(value, np.ndarray):
        return ["array", pools.add(value)]
    if isinstance(value, float) and not math.isfinite(value):
        return ["number", pools.add(np.asarray(value))]
    if isinstance(value, dict):
        return {key: _set_aside(item, pools) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return ["list", [_set_aside(item, pools) for item in value]]
    return plain(value)


def _restore(value: Any, stored: Mapping[str, Array]) -> Any:
    match value:
        case ["array", [kind, start, shape]]:
            return stored[kind][start : start + math.prod(shape)].reshape(shape)
        case ["array", index]:  # Format 1.
            return stored[f"a{index}"]
        case ["number", place]:
            return float(_restore(["array", place], stored))
        case ["list", items]:
            return [_restore(item, stored) for item in items]
        case dict():
            return {key: _restore(item, stored) for key, item in value.items()}
    return value
