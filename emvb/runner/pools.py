"""Where batches run: in this process, in worker processes, or on a Dask cluster."""

import os
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from emvb.errors import InputError, require_count
from emvb.runner.experiment import Cell
from emvb.runner.fingerprint import emvb_digest
from emvb.runner.worker import Batch, run_batch

MOST_WORKERS = 1024
_CONNECT_SECONDS = 10
_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # loky replaces a worker that has grown, as one does when it compiles or imports PyMC.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",
}

type Submit = Callable[[Sequence[Cell]], Future[Batch]]


class Pool(Protocol):
    #: What a batch raises if its worker died.
    lost: tuple[type[Exception], ...]

    def width(self) -> int:
        """How many batches to keep under way."""

    def start(self, packed: bytes) -> Submit:
        """Share some packed work, and return the function that starts a batch of it."""

    def close(self) -> None:
        """Stop at once."""


@contextmanager
def opened(workers: int | None, scheduler: str | None) -> Iterator[Pool]:
    if scheduler is not None and workers is not None:
        raise InputError("a cluster has its own workers: give a scheduler or workers, not both")
    if workers is None:
        from emvb.inference.threads import available_threads

        workers = available_threads()
    workers = require_count("workers", workers, least=0, most=MOST_WORKERS)
    pool: Pool = Cluster(scheduler) if scheduler else Processes(workers) if workers else Here()
    try:
        yield pool
    finally:
        pool.close()


class Here:
    """No workers: cells run in this process, where a debugger can reach them."""

    lost: tuple[type[Exception], ...] = ()

    def width(self) -> int:
        return 1

    def start(self, packed: bytes) -> Submit:
        token = secrets.token_hex()

        def submit(cells: Sequence[Cell]) -> Future[Batch]:
            future = Future[Batch]()
            future.set_result(run_batch(token, packed, cells))
            return future

        return submit

    def close(self) -> None:
        pass


class Processes:
    """One executor for each worker, because the death of one would break all of a shared pool."""

    lost: tuple[type[Exception], ...] = (BrokenExecutor,)

    def __init__(self, count: int) -> None:
        self._count = count
        self._latest: dict[Any, Future[Batch]] = {}
        self._folder = TemporaryDirectory(prefix="emvb-")

    def width(self) -> int:
        return self._count

    def start(self, packed: bytes) -> Submit:
        # In a file, so that large data are not sent again with every batch.
        path = Path(self._folder.name, secrets.token_hex())
        path.write_bytes(packed)
        return lambda cells: self._submit(path.name, path, cells)

    def _submit(self, *arguments: Any) -> Future[Batch]:
        from loky import ProcessPoolExecutor

        for executor in [e for e, latest in self._latest.items() if latest.done()]:
            try:
                self._latest[executor] = executor.submit(run_batch, *arguments)
                return self._latest[executor]
            except BrokenExecutor:
                del self._latest[executor]
                executor.shutdown(kill_workers=True)
        executor = ProcessPoolExecutor(
            1, initializer=_serve, initargs=(os.getpid(),), env=_ENVIRONMENT
        )
        self._latest[executor] = executor.submit(run_batch, *arguments)
        return self._latest[executor]

    def close(self) -> None:
        for executor, latest in self._latest.items():
            executor.shutdown(kill_workers=not latest.done())
        self._folder.cleanup()


def _serve(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()


class Cluster:
    """A Dask cluster. Its scheduler itself moves a lost worker's batches, a few times over."""

    def __init__(self, address: str) -> None:
        try:
            from distributed import Client, KilledWorker
        except ImportError:
            raise InputError("a scheduler needs Dask: pip install 'emvb[dask]'") from None
        try:
            self._client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from error
        self.lost: tuple[type[Exception], ...] = (KilledWorker,)
        self._executor = self._client.get_executor(pure=False)

    def width(self) -> int:
        return max(sum(self._client.nthreads().values()), 1)

    def start(self, packed: bytes) -> Submit:
        if not self._client.nthreads():
            from rich.console import Console

            Console(stderr=True).print("Waiting for the cluster to have a worker")
        try:
            same = self._client.submit(emvb_digest, pure=False).result() == emvb_digest()
        except ImportError:
            same = False
        if not same:
            raise InputError("the cluster's workers need the same emvb as this machine has")
        # As a task's result, not scattered, so that it can be made again if its worker is lost.
        token, shared = secrets.token_hex(), self._client.submit(bytes, packed, pure=False)
        return lambda cells: self._executor.submit(_run_held, token, shared, _Opaque(cells))

    def close(self) -> None:
        self._executor.shutdown(wait=False)
        self._client.close()


class _Opaque:
    """Dask would search a list of cells for keys and tasks."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.cells = cells


def _run_held(token: str, packed: bytes, held: _Opaque) -> Batch:
    return run_batch(token, packed, held.cells)
