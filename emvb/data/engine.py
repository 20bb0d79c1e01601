"""DuckDB, set up to touch nothing but the file that it is given."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


@contextmanager
def workspace() -> Iterator[tuple["DuckDBPyConnection", Path]]:
    """Yield a private connection, and the path for a scratch CSV file that is removed after."""
    import duckdb

    with tempfile.TemporaryDirectory(prefix="emvb-") as folder:
        settings: dict = {
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": folder,
        }
        with duckdb.connect(config=settings) as connection:
            connection.execute("SET enable_progress_bar = false")
            yield connection, Path(folder, "table.csv")
