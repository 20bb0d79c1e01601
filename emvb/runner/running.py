"""`emvb.run`: from experiments to a folder of results."""

import re
from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any

from emvb.errors import InputError, require_count, require_path
from emvb.runner import pools, store, writing
from emvb.runner.experiment import Experiment
from emvb.runner.loading import load
from emvb.runner.results import Results
from emvb.runner.schedule import complete

type Source = Experiment | str | PathLike[str]


def run(experiment: Source, out: str | PathLike[str] = "emvb-results", **options: Any) -> Results:
    """Run the cells that are not already in `out`, and write a table, a report and an index.

    Args:
        experiment: An `Experiment`, or the path of a Python or TOML file that holds one.
        options: `quick`, `workers`, `scheduler`, `seed` and `progress`, as for `run_all`.
    """
    (results,) = run_all([experiment], out, **options)
    return results


def run_all(
    experiments: Sequence[Source],
    out: str | PathLike[str] = "emvb-results",
    *,
    quick: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Iterator[Results]:
    """Yield each experiment's results in turn. All are checked first, and all share the workers.

    Args:
        quick: Whether to run the smaller grids.
        workers: How many processes; by default one for each core. 0 runs cells in this one.
        scheduler: The address of a Dask scheduler, to use its workers instead.
        seed: Enters every cell's seed. No result depends on anything else here.
    """
    seed, out = require_count("seed", seed, least=0), require_path(out)
    loaded = [each if isinstance(each, Experiment) else load(each) for each in experiments]
    names = list(map(_folder_name, loaded))
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two experiments are called {twice[0]!r}; give one another `name`")
    if empty := [each.title for each in loaded if not each.grids]:
        raise InputError(f"{empty[0]!r} has no cells; add some with @experiment.cells(...)")
    plans = [[grid.cut_down() if quick else grid for grid in each.grids] for each in loaded]

    with pools.opened(workers, scheduler) as pool:
        kept = writing.prepare(out, names)
        for experiment, name, grids in zip(loaded, names, plans, strict=True):
            with store.opened(kept / f"{name}.sqlite") as cells:
                done = [complete(g, experiment.folder, seed, cells, pool, progress) for g in grids]
            results = writing.write(
                Results(experiment, done, out / name / writing.PAGE, quick, seed)
            )
            writing.write_index(out)
            yield results


def _folder_name(experiment: Experiment) -> str:
    words = re.findall(r"[\w-]+", experiment.name or experiment.title.lower())
    return "-".join(words)[:60] or "experiment"
