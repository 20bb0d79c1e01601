from .columns import Table as Table
from .convert import as_data as as_data
from .files import read_table as read_table
from .observed import Data as Data
from .scan import scan_table as scan_table
from .writing import write_csv as write_csv
