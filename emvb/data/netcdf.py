"""Groups of labelled arrays as a netCDF-4 file.

Such a file is HDF5 whose axes have dimension scales attached. h5py writes that ten times as fast
as h5netcdf does, and needs no xarray, which takes longer to import than most fits take.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from emvb.arrays import Array

#: How netCDF marks the scale of a dimension that has no labels. Its length follows.
_UNLABELLED = "This is a netCDF dimension but not a netCDF variable."


@dataclass(frozen=True)
class Group:
    """The arguments of an `xarray.Dataset`.

    Attributes:
        variables: For each, the names of its dimensions and its values.
        coords: The labels along some of the dimensions, as numbers or text.
    """

    variables: Mapping[str, tuple[Sequence[str], Array]] = field(default_factory=dict)
    coords: Mapping[str, Array] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)


def write(path: Path, groups: Mapping[str, Group]) -> None:
    """Write the groups under their names, of which "/" is the root's."""
    with h5py.File(path, "w", track_order=True) as file:
        for name, group in groups.items():
            _fill(file if name == "/" else file.create_group(name, track_order=True), group)


def _fill(place: h5py.Group, group: Group) -> None:
    place.attrs.update(group.attrs)
    scales = {}
    for dimension, labels in group.coords.items():
        scales[dimension] = _create(place, dimension, labels)
        scales[dimension].make_scale(dimension)
    for name, (dimensions, values) in group.variables.items():
        variable = _create(place, name, values)
        for axis, (dimension, length) in enumerate(zip(dimensions, values.shape, strict=True)):
            if dimension not in scales:
                scales[dimension] = place.create_dataset(dimension, (length,), ">f4")
                scales[dimension].make_scale(f"{_UNLABELLED}{length:10}")
            h5py.h5ds.attach_scale(variable.id, scales[dimension].id, axis)


def _create(place: h5py.Group, name: str, values: Array) -> h5py.Dataset:
    if values.dtype.kind == "U":
        return place.create_dataset(name, data=values.astype(h5py.string_dtype()))
    if values.dtype != bool:
        return place.create_dataset(name, data=values)
    # netCDF has no Booleans. This is how xarray marks the bytes that stand for them.
    variable = place.create_dataset(name, data=values.astype(np.int8))
    variable.attrs["dtype"] = "bool"
    return variable


def read_attributes(path: Path) -> dict[str, Any]:
    """The root's attributes."""
    with h5py.File(path) as file:
        return dict(file.attrs)


def read_numbers(path: Path, group: str) -> dict[str, Array]:
    """The values of a group's variables, leaving out the labels of its dimensions."""
    with h5py.File(path) as file:
        return {
            name: np.asarray(variable[()], bool if variable.attrs.get("dtype") == "bool" else None)
            for name, variable in file[group].items()
            if not variable.is_scale
        }
