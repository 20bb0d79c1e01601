"""From a grid to an outcome for each cell: reuse what is kept, and share out the rest."""

import math
import sys
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from emvb.errors import InputError
from emvb.progress import steps
from emvb.runner.experiment import Cell, Grid
from emvb.runner.fingerprint import Fingerprints, emvb_digest
from emvb.runner.inputs import named_files
from emvb.runner.pools import Pool
from emvb.runner.store import Store
from emvb.runner.worker import Batch, Outcome, Work

_LARGEST_BATCH = 512
#: A cell that is alone on a worker when it dies, this many times, is taken to be the cause.
_DEATHS = 2
_DIED = Outcome((), error="its worker died, perhaps for lack of memory")


@dataclass(frozen=True, eq=False)
class Completed:
    """A grid's cells and their outcomes, of which `reused` came from an earlier run."""

    grid: Grid
    cells: Sequence[Cell]
    outcomes: Sequence[Outcome]
    reused: int


def complete(
    grid: Grid, folder: Path | None, seed: int, store: Store, pool: Pool, progress: bool
) -> Completed:
    prints, cells = Fingerprints(), grid.cells(seed)
    platform = emvb_digest(), sys.version_info[:2], *map(version, ("numpy", "scipy", "numba"))
    try:
        code, keys = prints.of((grid.function, platform)).hex(), _keys(grid, cells, prints)
    except RecursionError:
        raise InputError(
            f"{grid.name} uses an object that is too deeply nested to send to a worker; "
            "make it inside the function"
        ) from None
    known = store.finished(code)
    # Replicate by replicate, which mixes cheap cells with dear ones and keeps the bar honest.
    missing = [index for index, key in enumerate(keys) if key not in known]
    missing.sort(key=lambda index: cells[index].replicate)

    def finishing() -> Iterator[int]:
        work = Work(grid, folder, named_files(prints.texts, folder))
        for indices, batch in _batches(work, cells, missing, pool):
            new = {keys[i]: outcome for i, outcome in zip(indices, batch.outcomes, strict=True)}
            store.keep(code, new, batch.inputs)
            known.update(new)
            yield from indices

    if missing:
        for _ in zip(steps(missing, grid.name, progress), finishing(), strict=True):
            pass
    return Completed(grid, cells, [known[key] for key in keys], len(cells) - len(missing))


def _keys(grid: Grid, cells: Sequence[Cell], prints: Fingerprints) -> list[str]:
    """What tells cells apart: their own arguments, and not the grid that they are in."""
    values = {}
    for name, axis in grid.axes.items():
        for label, value in axis.items():
            # Each afresh, since a digest can depend on what was met before it.
            own = Fingerprints()
            values[name, label] = own.of((name, label, value)).hex()
            prints.texts |= own.texts
    arguments = (sorted(values[pair] for pair in cell.labels.items()) for cell in cells)
    return [f"{c.replicate} {c.seed} {''.join(a)}" for c, a in zip(cells, arguments, strict=True)]


def _batches(
    work: Work, cells: Sequence[Cell], missing: Sequence[int], pool: Pool
) -> Iterator[tuple[list[int], Batch]]:
    """Batches as they finish. They double in size for as long as workers get through them."""
    submit, queue, size = pool.start(work.pack()), deque(missing), 1
    running: dict[Future[Batch], list[int]] = {}
    suspects, deaths = deque[int](), Counter[int]()
    while queue or suspects or running:
        width = pool.width()
        while (queue or suspects) and len(running) < width:
            share = min(size, math.ceil(len(queue) / width))
            sent = [suspects.popleft()] if suspects else [queue.popleft() for _ in range(share)]
            running[submit([cells[index] for index in sent])] = sent
        # The wait ends now and then, in case a cluster has grown.
        for future in wait(running, timeout=5, return_when=FIRST_COMPLETED).done:
            sent = running.pop(future)
            try:
                batch = future.result()
            except pool.lost:
                deaths[sent[0]] += len(sent) == 1
                if deaths[sent[0]] < _DEATHS:
                    suspects.extend(sent)
                    continue
                batch = Batch([_DIED], {})
            done = len(batch.outcomes)
            queue.extendleft(reversed(sent[done:]))
            size = done if done < len(sent) else min(2 * done, _LARGEST_BATCH)
            yield sent[:done], batch
