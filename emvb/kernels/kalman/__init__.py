"""The E-step for a Gaussian chain: the Kalman filter, and the disturbance smoother.

    x_1 ~ N(m, P),    x_t+1 = A x_t + b + w_t,    y_t = C x_t + c + v_t,
    w_t ~ N(0, Q),    v_t ~ N(0, diag(R))

Cells are taken one at a time (Durbin and Koopman, 2012, section 6.4), so no matrix is inverted or
is larger than k × k, an empty cell is simply skipped, and any variance may be 0.

Covariances do not depend on the cells' values. Once they stop changing they are computed once for
a whole *run* of rows, which lasts until the pattern of empty cells changes or the sequence ends.

`rows` is (rows, d) with NaN for an empty cell. Sequence s covers rows edges[s] to edges[s + 1].
"""

from emvb.kernels.kalman.filtering import Path, System, forward
from emvb.kernels.kalman.smoothing import Spread, backward

__all__ = ["Path", "Spread", "System", "backward", "forward"]
