"""Input and output: from arrays, frames and files to `Data`, and from columns to CSV."""

from emvb.data.columns import Table
from emvb.data.convert import as_data
from emvb.data.files import read_table
from emvb.data.table import Data
from emvb.data.writing import write_csv

__all__ = ["Data", "Table", "as_data", "read_table", "write_csv"]
