"""`read_table`: a file as a `Table`."""

import os

from emvb.data.columns import Table


def read_table(path: str | os.PathLike[str]) -> Table:
    raise NotImplementedError
