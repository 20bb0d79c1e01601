"""The short list of functions that a formula may call, and their values on columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from emvb.arrays import Array
from emvb.data.expressions import Call, Expression, Name, Number
from emvb.errors import InputError

HIGHEST_DEGREE = 30


def _comparison(test: np.ufunc) -> Callable[[Array, Array], Array]:
    """1 where the test holds and 0 where it does not. An empty cell stays empty."""
    return lambda left, right: np.where(np.isnan(left + right), np.nan, test(left, right))


_UNARY: dict[str, Callable[[Array], Array]] = {
    "I": np.positive,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "sin": np.sin,
    "cos": np.cos,
}
_OPERATORS: dict[str, Callable[..., Array]] = {
    "(": np.positive,
    "-": np.negative,
    "+": lambda *summands: reduce(np.add, summands),
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    "<": _comparison(np.less),
    "<=": _comparison(np.less_equal),
    ">": _comparison(np.greater),
    ">=": _comparison(np.greater_equal),
    "==": _comparison(np.equal),
    "!=": _comparison(np.not_equal),
}
#: These need constants from the training data.
LEARNED = ("scale", "center", "poly")


def require_arithmetic(expression: Expression) -> None:
    """Refuse an expression that is not one number for each row."""
    match expression:
        case Name("."):
            raise InputError("the formula can use . only as a term, not inside a function")
        case Call(function, arguments):
            is_unary = function in _UNARY or function in ("scale", "center")
            if function not in _OPERATORS and not (is_unary and len(arguments) == 1):
                raise InputError(
                    f"the formula cannot use {str(expression)!r:.80} there. It knows arithmetic; "
                    f"{', '.join(_UNARY)}, scale and center, of one argument each; and as terms "
                    "factor(x), poly(x, degree) and offset(x)"
                )
            for argument in arguments:
                require_arithmetic(argument)


def polynomial_degree(call: Call) -> int:
    """The degree of poly(x, degree), checked."""
    match call.arguments:
        case (x, Number(degree) | Call("=", (Name("degree"), Number(degree)))):
            if degree in range(1, HIGHEST_DEGREE + 1):
                require_arithmetic(x)
                return int(degree)
    raise InputError(
        f"the formula has {str(call)!r:.80}, but poly takes a variable and a degree from 1 to "
        f"{HIGHEST_DEGREE}; for raw powers, write x + I(x^2)"
    )


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Gives the values of expressions on some rows.

    Attributes:
        cells: Each variable's (rows,) values.
        weights: (rows,) frequencies.
        constants: What each learned transform needs. One that is absent is learned from these rows.
    """

    cells: Mapping[str, Array]
    weights: Array
    constants: dict[Call, Array]

    def __call__(self, expression: Expression) -> Array:
        """(rows,) values, or (degree, rows) for a polynomial."""
        if isinstance(expression, Name):
            return self.cells[expression.name]
        if isinstance(expression, Number):
            return np.full(len(self.weights), expression.value)
        function = _UNARY.get(expression.function) or _OPERATORS.get(expression.function)
        with np.errstate(all="ignore"):
            if function is not None:
                return function(*map(self, expression.arguments))
            return self._learned(expression, self(expression.arguments[0]))

    def _learned(self, call: Call, x: Array) -> Array:
        """Centring and scaling are the first step of the recurrence for orthogonal polynomials."""
        degree = polynomial_degree(call) if call.function == "poly" else 1
        if call not in self.constants:
            if call.function != "center" and len(np.unique(x)) <= degree:
                raise InputError(f"{call} needs more than {degree} distinct value(s) in the data")
            self.constants[call] = _recurrence(x, self.weights, degree)
        centres, norms = self.constants[call]
        if call.function == "center":
            return x - centres[0]
        basis = [np.zeros_like(x), np.full_like(x, 1 / norms[0])]
        for k in range(degree):
            basis.append(((x - centres[k]) * basis[-1] - norms[k] * basis[-2]) / norms[k + 1])
        if call.function == "poly":
            return np.array(basis[2:])
        return basis[2] * np.sqrt(norms[0] ** 2 - 1)


def _recurrence(x: Array, weights: Array, degree: int) -> Array:
    """(a, b) such that b[k+1] p[k+1] = (x − a[k]) p[k] − b[k] p[k−1] are orthonormal on `x`."""
    centres, norms = constants = np.zeros((2, degree + 1))
    previous, current = np.zeros_like(x), np.ones_like(x)
    for k in range(degree + 1):
        norms[k] = np.sqrt(weights @ current**2)
        current = current / norms[k]
        centres[k] = weights @ (x * current**2)
        previous, current = current, (x - centres[k]) * current - norms[k] * previous
    return constants
