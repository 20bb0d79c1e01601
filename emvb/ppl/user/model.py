"""`from_pymc`: a user's PyMC model as one that emvb's methods take."""

import runpy
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm

from emvb.data import Data
from emvb.data.columns import suggestion
from emvb.errors import InputError, describe, require_named
from emvb.joint import Joint
from emvb.models.described import Described, Description, Entry, description_key
from emvb.numerics import numerics
from emvb.ppl.user.analysis import Analysis
from emvb.ppl.user.joint import UserJoint
from emvb.ppl.user.observations import Unit, observations
from emvb.ppl.user.reading import MISSING, Source, read
from emvb.ppl.user.symmetry import Symmetry
from emvb.ppl.user.variables import Part
from emvb.priors.part import Setting

_ROLES = ("prior", "likelihood")


@dataclass(frozen=True, eq=False)
class Analyses:
    """A model's analysis, and that of the same with its continuous latent variables among θ."""

    plain: Symmetry
    states: Mapping[str, Any]

    @cached_property
    @numerics()
    def lifted(self) -> Symmetry | None:
        reading = self.plain.analysis.reading
        discrete = [v.name for v in reading.latents if v.states and v.name in reading.source.values]
        parts = {term.name: term.part for term in reading.terms}
        roles = {
            p.name: _ROLES[parts[p.name] is not Part.PRIOR] for p in reading.source.model.potentials
        }
        try:
            other = read(reading.source, discrete, self.states, roles)
            return Symmetry(Analysis.of(other, self.plain.analysis))
        except InputError:  # They are too many, or they depend on the discrete ones.
            return None


@dataclass(frozen=True)
class UserModel(Described):
    """What `from_pymc` returns. Its priors and its data are those of the PyMC model."""

    analyses: Analyses = field(default=None, repr=False)  # type: ignore[assignment]

    @classmethod
    def arguments(cls) -> list[str]:
        return Described.arguments()

    def read(self, source: Any, columns: Sequence[str] | None = None, **roles: Any) -> Data:
        given = {"data": source, "columns": columns, **roles}
        if unwanted := [name for name, value in given.items() if value is not None]:
            raise InputError(f"a PyMC model holds its own data, so it takes no `{unwanted[0]}`")
        analysis = self.analyses.plain.analysis
        return replace(observations(analysis.reading), notes=analysis.notes)

    def condense(self, data: Data) -> Data:
        return Unit(np.zeros((1, 1)), ("all the data",), count=data.n)

    def lifts(self, summable: bool) -> bool:
        analysis = self.analyses.plain.analysis
        is_needed = not (summable and len(analysis.pilot.centre))
        return is_needed and not analysis.sites.radices.all() and self.analyses.lifted is not None

    def assemble(self, setting: Setting) -> Joint:
        symmetry = self.analyses.lifted if setting.lifted else self.analyses.plain
        assert symmetry
        description = _description(symmetry.analysis)
        extras = {description_key(setting.lifted): description.encode()}
        setting = replace(setting, profile=replace(setting.profile, extras=extras))
        return UserJoint(k=symmetry.k, description=description, symmetry=symmetry).bind(setting)


def _description(analysis: Analysis) -> Description:
    reading, source = analysis.reading, analysis.reading.source
    blocks = {
        v.name: Entry(v.node.shape, v.dims, v.support.size) for v in reading.parameters if v.support
    }
    derived = {
        n: Entry(node.shape, source.dims(n, node.ndim)) for n, node in reading.derived.items()
    }
    kept, coords = analysis.summaries.entries, dict[str, Any](analysis.summaries.coords)
    for entry in (blocks | derived | kept).values():
        for dim, length in zip(entry.dims, entry.shape, strict=True):
            labels = source.model.coords.get(dim) or ()
            coords.setdefault(dim, list(map(_label, labels)) if len(labels) == length else length)
    return Description(blocks, derived, kept, coords)


def _label(value: Any) -> Any:
    """A coordinate as a number or as text."""
    plain = (
        value.item()
        if isinstance(value, np.number | np.bool_) and value.dtype.kind != "m"
        else value
    )
    return plain if isinstance(plain, int | float) else str(plain)


def from_pymc(
    model: pm.Model,
    latent: Any = (),
    *,
    potentials: Mapping[str, str] | None = None,
    states: Mapping[str, Sequence[int]] | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> UserModel:
    """A PyMC model as the spec for `fit`, `explain`, `compare` and `evidence`.

    The model is read now, with the present values of any `pm.Data`, and is not changed.

    Args:
        latent: The free variables, or their names, that are z. The others are θ.
        potentials: "prior" or "likelihood", for any `pm.Potential` by name. By default one is part
            of the prior if it involves neither data nor latent variables.
        states: The values of any discrete latent variable by name, if its distribution has no end.
        fixed: Values for parameters that are not learned.
    """
    if not isinstance(model, pm.Model):
        raise InputError(f"from_pymc needs a pm.Model, not a {type(model).__name__}")
    if not model.free_RVs:
        raise InputError("the PyMC model has no free variables, so there is nothing to learn")
    listed = (
        latent
        if isinstance(latent, Sequence | set | None) and not isinstance(latent, str)
        else [latent]
    )
    names = [str(getattr(each, "name", each)) for each in listed or ()]
    free = [each.name for each in model.free_RVs]
    potentials, states = (
        dict(require_named(*p))
        for p in [("potentials", potentials or {}), ("states", states or {})]
    )
    for name in names:
        if name not in free:
            is_other = name in model.named_vars
            cause = "it is not a free variable" if is_other else "the model has no such variable"
            raise InputError(f"{name!r} cannot be latent: {cause}{suggestion(name, free)}")
    for name, role in potentials.items():
        if name not in (known := [each.name for each in model.potentials]):
            raise InputError(f"the model has no Potential {name!r}{suggestion(name, known)}")
        if role not in _ROLES:
            raise InputError(f"the Potential {name} must be 'prior' or 'likelihood', not {role!r}")
    for name in states:
        if name not in names or model[name].dtype.startswith("float"):
            raise InputError(f"`states` names {name!r}, which is not a discrete latent variable")
    with numerics():
        source = Source.of(model)
        names = [name for name in source.values if name in names or name.endswith(MISSING)]
        analysis = Analysis.of(read(source, names, states, potentials))
    return UserModel(names, Analyses(Symmetry(analysis), states), fixed=fixed or {})


def from_file(reference: str, latent: Sequence[str] = ()) -> UserModel:
    """Run the file in "model.py:name", and take a `pm.Model`, a result of `from_pymc`, or a
    function that makes either."""
    path, _, name = reference.rpartition(":")
    if not (path and name.isidentifier()):
        raise InputError(f"name a file and the model in it, as in model.py:name, not {reference!r}")
    if not Path(path).is_file():
        raise InputError(f"cannot read {path}: there is no such file")
    # As for a script, modules beside the file can be imported.
    sys.path.insert(0, folder := str(Path(path).resolve().parent))
    try:
        with redirect_stdout(sys.stderr):
            made = runpy.run_path(path, run_name=Path(path).stem)
            found = made.get(name)
            found = found() if callable(found) and not isinstance(found, pm.Model) else found
    except (Exception, SystemExit) as error:
        raise InputError(f"running {path} failed: {describe(error)}") from error
    finally:
        sys.path.remove(folder)
    if name not in made:
        models = [key for key, value in made.items() if isinstance(value, pm.Model)]
        raise InputError(f"{path} defines no {name!r}{suggestion(name, models)}")
    if not isinstance(found, UserModel):
        return from_pymc(found, latent)
    if latent:
        raise InputError(f"{name} comes from from_pymc, so its latent variables are already named")
    return found
