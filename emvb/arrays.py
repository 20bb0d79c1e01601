"""Names for the array types used throughout."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Parameters = dict[str, Array]
type Rng = np.random.Generator
