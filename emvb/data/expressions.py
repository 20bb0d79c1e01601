"""The syntax of a formula, which is R's. Text becomes a tree, and is never run as code."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from emvb.errors import InputError

DEEPEST = 60

_PLAIN_NAME = r"[^\W\d][\w.]*|\.(?!\d)[\w.]*"
_TOKEN = re.compile(
    rf"(?P<number>(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)|(?P<name>{_PLAIN_NAME}|`[^`]+`)"
    r"|\|\||\*\*|[<>=!]=|\S"
)
# How tightly each operator holds its operands.
_GRIP = {"~": 1, "=": 2, "|": 3, "||": 3, "+": 5, "-": 5, "*": 6, "/": 6, ":": 7, "^": 9}
_GRIP |= dict.fromkeys(("<", "<=", ">", ">=", "==", "!="), 4)
_SIGN_GRIP = 8


@dataclass(frozen=True)
class Name:
    """A column, or "." for all the others."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Number:
    value: float

    def __str__(self) -> str:
        return "pi" if self.value == math.pi else f"{self.value:.15g}"


@dataclass(frozen=True)
class Call:
    """A function or an operator. "(" brackets, "-" negates, and "+" adds any number of operands."""

    function: str
    arguments: tuple["Expression", ...]

    def __str__(self) -> str:
        parts = list(map(str, self.arguments))
        if self.function == "-":
            return f"-{parts[0]}"
        if self.function == "+":
            return parts[0] + "".join(
                f" - {p[1:]}" if p[0] == "-" else f" + {p}" for p in parts[1:]
            )
        if self.function in _GRIP:
            is_tight = self.function in ("^", ":", "/")
            return (self.function if is_tight else f" {self.function} ").join(parts)
        return f"{self.function.rstrip('(')}({', '.join(parts)})"


type Expression = Name | Number | Call


def walk(expression: Expression) -> Iterator[Expression]:
    """An expression and everything inside it."""
    yield expression
    if isinstance(expression, Call):
        for argument in expression.arguments:
            yield from walk(argument)


def names_in(*expressions: Expression | None) -> tuple[str, ...]:
    """The columns that some expressions mention, in order and once each."""
    parts = (part for whole in expressions if whole is not None for part in walk(whole))
    return tuple(dict.fromkeys(part.name for part in parts if isinstance(part, Name)))


def to_tree(text: str) -> Expression:
    """Parse by precedence climbing."""
    parser = _Parser(text)
    tree = parser.expression(0, 0)
    parser.expect("")
    return tree


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.unread = list(_TOKEN.finditer(text))[::-1]

    @property
    def ahead(self) -> str:
        return self.unread[-1][0].replace("**", "^") if self.unread else ""

    def accept(self, token: str) -> bool:
        return self.ahead == token and (not token or bool(self.unread.pop()))

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error()

    def error(self) -> InputError:
        if not self.unread:
            return InputError(f"the formula {self.text!r:.200} ends too soon")
        return InputError(
            f"the formula {self.text!r:.200} has an unexpected {self.ahead!r} at character "
            f"{self.unread[-1].start() + 1}; a name with spaces or symbols goes in `back quotes`"
        )

    def expression(self, grip: int, depth: int) -> Expression:
        """Read on while the operators hold more tightly than `grip`."""
        left = self.operand(depth)
        while _GRIP.get(operator := self.ahead, 0) > grip:
            depth += 1
            if operator in ("+", "-"):
                left = Call("+", (left, *self.summands(depth)))
            else:
                self.unread.pop()
                right = self.expression(_GRIP[operator] - (operator == "^"), depth)
                left = Call(operator, (left, right))
        return left

    def summands(self, depth: int) -> Iterator[Expression]:
        """Sums are kept flat, so that a thousand predictors do not make a deep tree."""
        while self.ahead in ("+", "-"):
            sign = self.unread.pop()[0]
            summand = self.expression(_GRIP[sign], depth)
            yield summand if sign == "+" else Call("-", (summand,))

    def operand(self, depth: int) -> Expression:
        if depth > DEEPEST:
            raise InputError(f"the formula is nested more than {DEEPEST} deep")
        if self.accept("-"):
            return Call("-", (self.expression(_SIGN_GRIP, depth + 1),))
        if self.accept("+"):
            return self.expression(_SIGN_GRIP, depth + 1)
        if self.accept("("):
            inner = self.expression(_GRIP["="], depth + 1)
            self.expect(")")
            return Call("(", (inner,))
        if not self.unread or self.unread[-1].lastgroup is None:
            raise self.error()
        token = self.unread.pop()
        if token.lastgroup == "number":
            return Number(float(token[0]))
        if token[0].startswith("`") or not self.accept("("):
            return Name(token[0].strip("`"))
        arguments = [self.expression(_GRIP["~"], depth + 1)]
        while self.accept(","):
            arguments.append(self.expression(_GRIP["~"], depth + 1))
        self.expect(")")
        return Call(token[0], tuple(arguments))


def with_pi(expression: Expression, is_angle: bool = False) -> Expression:
    """With the number in place of the name pi in any angle. Elsewhere it is a name like others."""
    if isinstance(expression, Call):
        is_angle |= expression.function in ("sin", "cos")
        return Call(expression.function, tuple(with_pi(a, is_angle) for a in expression.arguments))
    return Number(math.pi) if is_angle and expression == Name("pi") else expression
