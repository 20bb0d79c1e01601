"""Formulas in lme4's notation: which terms are fixed, and which vary by which groups."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from emvb.data.expressions import Call, Expression, Name, Number, names_in, to_tree, walk, with_pi
from emvb.data.transforms import LEARNED, polynomial_degree, require_arithmetic
from emvb.errors import InputError

MOST_TERMS = 20_000
#: The column of `Data` that says how often each row occurs within its group.
REPEATS = "(repeats)"
LABELLING = ("factor", "as.factor", "C")

#: A product of factors. The empty one is the intercept.
type Term = tuple[Expression, ...]


@dataclass(frozen=True)
class RandomTerm:
    """(terms | grouping), or with || if not `is_correlated`. a:b is the grouping ("a", "b")."""

    terms: tuple[Term, ...]
    grouping: tuple[str, ...]
    is_correlated: bool

    @property
    def name(self) -> str:
        return ":".join(self.grouping)


@dataclass(frozen=True)
class Formula:
    """A formula with its operators multiplied out.

    Attributes:
        response: What is modelled; for a binomial response, the number of successes.
        trials: The number of trials, if the response is binomial and the user gave one.
        fixed: The fixed terms, those with fewer factors first.
        varying: The random terms, in the order written.
        offsets: What is added to the linear predictor with no coefficient.
        has_dot: Whether "." stood for the other columns.
        removed: The columns that are taken out as terms of their own, as in ". - b".
    """

    response: Expression
    trials: Expression | None
    fixed: tuple[Term, ...]
    varying: tuple[RandomTerm, ...]
    offsets: tuple[Expression, ...]
    has_dot: bool
    removed: tuple[str, ...]

    @cached_property
    def groupings(self) -> dict[str, tuple[str, ...]]:
        """Each grouping's name, and the columns whose combinations are its groups."""
        return {part.name: part.grouping for part in self.varying}

    @cached_property
    def groups(self) -> tuple[str, ...]:
        """The columns that the groupings use."""
        return tuple(dict.fromkeys(name for part in self.varying for name in part.grouping))

    @cached_property
    def factors(self) -> tuple[Expression, ...]:
        """What the fixed and the random terms are products of."""
        terms = (*self.fixed, *(term for part in self.varying for term in part.terms))
        return tuple(dict.fromkeys(factor for term in terms for factor in term))

    @cached_property
    def outcomes(self) -> tuple[str, ...]:
        """The columns that only the response and its trials use. New data may lack them."""
        inputs = names_in(*self.factors, *self.offsets)
        return tuple(name for name in names_in(self.response, self.trials) if name not in inputs)

    @cached_property
    def variables(self) -> tuple[str, ...]:
        """Every column that is used, the response first."""
        groups = map(Name, self.groups)
        return names_in(self.response, self.trials, *self.factors, *self.offsets, *groups)

    @cached_property
    def numeric(self) -> tuple[Expression, ...]:
        """The expressions that are not labels by request. A bare name may yet hold text."""
        every = (self.response, self.trials, *self.factors, *self.offsets)
        return tuple(part for part in every if part is not None and not is_labelled(part))

    @cached_property
    def plain(self) -> tuple[str, ...]:
        """The fixed terms' columns, if each but the intercept is just a column; otherwise none."""
        terms = [term for term in self.fixed if term]
        is_plain = all(len(term) == 1 and isinstance(term[0], Name) for term in terms)
        return tuple(str(term[0]) for term in terms) if is_plain else ()

    @cached_property
    def as_numbers(self) -> frozenset[str]:
        """The columns in the `numeric` expressions."""
        return frozenset(names_in(*self.numeric))

    @cached_property
    def as_labels(self) -> frozenset[str]:
        """The columns that give groups, or are inside factor( )."""
        return frozenset((*self.groups, *names_in(*filter(is_labelled, self.factors))))

    @cached_property
    def learned(self) -> tuple[Call, ...]:
        """The transforms that keep constants from the training data."""
        calls = (part for whole in self.numeric for part in walk(whole) if isinstance(part, Call))
        return tuple(dict.fromkeys(call for call in calls if call.function in LEARNED))


def is_labelled(expression: Expression) -> bool:
    """Whether the expression is factor(x)."""
    return isinstance(expression, Call) and expression.function in LABELLING


def label_column(name: str) -> str:
    """The column of `Data` that holds a variable as labels, when its own holds it as numbers."""
    return f"factor({name})"


def parse(
    text: str, columns: Sequence[str] = (), binomial: bool = False, trials: str | int | None = None
) -> Formula:
    """Read a formula.

    Args:
        text: Such as "reaction ~ days + (days | subject)".
        columns: What "." stands for, less the response, the offsets and the groupings. As in R,
            one that is named pi hides the number.
        binomial: Whether cbind(successes, failures) and successes / trials give the trials.
        trials: The trials as a column's name or a number, where the formula does not give them.
    """
    if not isinstance(text, str):
        raise InputError(f'the formula must be text such as "y ~ x", not {text!r:.60}')
    has_pi = "pi" in columns
    formula = _parse(text, (), has_pi, binomial, trials)
    if not formula.has_dot:
        return formula
    return _parse(text, _others(formula, columns), has_pi, binomial, trials)


def _others(formula: Formula, columns: Sequence[str]) -> tuple[str, ...]:
    taken = {*names_in(formula.response, formula.trials, *formula.offsets), *formula.groups}
    taken |= {REPEATS, *formula.groupings, *map(label_column, formula.as_labels)}
    return tuple(name for name in columns if name not in taken)


@lru_cache(maxsize=64)
def _parse(
    text: str, dot: tuple[str, ...], has_pi: bool, binomial: bool, trials: str | int | None
) -> Formula:
    tree = to_tree(text) if "~" in text.strip()[1:] else None
    match with_pi(tree) if tree and not has_pi else tree:
        case Call("~", (left, right)):
            reader = _Reader(dot)
            fixed = reader.model(right)
        case _:
            raise InputError(f"the formula {text!r:.200} needs a response, a ~ and terms: y ~ x")
    response, count = _response(left, binomial, trials)
    varying = tuple(dict.fromkeys(reader.varying))
    has_dot, removed = "." in names_in(right), tuple(reader.removed)
    formula = Formula(response, count, fixed, varying, tuple(reader.offsets), has_dot, removed)
    if response in formula.factors:
        raise InputError(f"the formula has the response {str(response)!r} on both sides")
    return formula


def _response(
    left: Expression, binomial: bool, trials: str | int | None
) -> tuple[Expression, Expression | None]:
    count: Expression | None = None
    match left:
        case Call("cbind", (successes, failures)) if binomial:
            left, count = successes, Call("+", (successes, failures))
        case Call("/", (successes, total)) if binomial:
            left, count = successes, total
        case Call("cbind"):
            raise InputError("cbind(successes, failures) is the response of the binomial family")
    if trials is not None:
        if count is not None:
            raise InputError("the formula's response gives the trials already: leave out trials")
        count = Name(trials) if isinstance(trials, str) else Number(trials)
    require_arithmetic(left if count is None else Call("+", (left, count)))
    if not names_in(left):
        raise InputError(f"the formula's response must use a column, not be {left}")
    return left, count


@dataclass
class _Reader:
    """Wilkinson and Rogers' algebra of terms. It sets random terms and offsets aside."""

    dot: tuple[str, ...]
    varying: list[RandomTerm] = field(default_factory=list)
    offsets: list[Expression] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)

    def model(self, expression: Expression) -> tuple[Term, ...]:
        """The terms of a right-hand side, which has an intercept unless it says otherwise."""
        return tuple(sorted(self.add([()], expression), key=len))

    def add(self, start: list[Term], expression: Expression) -> list[Term]:
        """The terms of `start`, once each summand in turn has added or removed its own."""
        terms = {frozenset(term): term for term in start}
        for summand in _summands(expression):
            match summand:
                case Number(0):
                    terms.pop(frozenset(), None)
                case Call("-", (removed,)):
                    for term in self.expand(removed):
                        terms.pop(frozenset(term), None)
                        if len(term) == 1 and isinstance(term[0], Name):
                            self.removed.append(term[0].name)
                case Call("(", (Call("|" | "||" as bar, (left, right)),)):
                    self.vary(left, right, is_correlated=bar == "|")
                case Call("offset", (offset,)):
                    require_arithmetic(offset)
                    self.offsets.append(offset)
                case _:
                    for term in self.expand(summand):
                        terms.setdefault(frozenset(term), term)
        return list(terms.values())

    def expand(self, expression: Expression) -> list[Term]:
        match expression:
            case Number(1):
                return [()]
            case Name("."):
                return [(Name(name),) for name in self.dot]
            case Call("(", (inner,)):
                return self.expand(inner)
            case Call("+" | "-"):
                return self.add([], expression)
            case Call(":" | "*" | "/" as operator, operands):
                left, right = map(self.expand, operands)
                if operator == ":":
                    return _products(left, right)
                if operator == "*":
                    return _distinct([*left, *right, *_products(left, right)])
                whole = tuple(factor for term in left for factor in term)
                return _distinct([*left, *_products([whole], right)])
            case Call("^", (base, Number(power))) if power in range(1, 100):
                return self.power(base, int(power))
            case Call("|" | "||"):
                raise InputError(f"a random term is added in brackets of its own: + ({expression})")
            case Number() | Call("^"):
                raise InputError(f"{expression} is not a term: arithmetic goes inside I( )")
        return [(_checked_factor(expression),)]

    def power(self, base: Expression, power: int) -> list[Term]:
        terms = single = self.expand(base)
        if len(single) == 1 and power > 1:
            raise InputError(f"in a formula {base}^{power} is just {base}: write I({base}^{power})")
        for _ in range(min(power, len(single)) - 1):
            terms = _distinct([*terms, *_products(terms, single)])
        return terms

    def vary(self, left: Expression, right: Expression, is_correlated: bool) -> None:
        inner = _Reader(())
        terms, groupings = inner.model(left), inner.expand(right)
        if not terms or inner.varying or inner.offsets or "." in names_in(left, right):
            raise InputError(f"({left} | {right}) must name the terms that vary, such as 1 or x")
        for grouping in groupings:
            if not grouping or not all(isinstance(f, Name) or is_labelled(f) for f in grouping):
                raise InputError(f"in ({left} | {right}), the groups must be given by columns")
            self.varying.append(RandomTerm(terms, names_in(*grouping), is_correlated))


def _summands(expression: Expression) -> tuple[Expression, ...]:
    if isinstance(expression, Call) and expression.function == "+":
        return expression.arguments
    return (expression,)


def _checked_factor(factor: Expression) -> Expression:
    match factor:
        case Call(function, (Name(name),)) if function in LABELLING and name != ".":
            pass
        case Call("poly") as call:
            polynomial_degree(call)
        case _:
            require_arithmetic(factor)
    return factor


def _products(left: Sequence[Term], right: Sequence[Term]) -> list[Term]:
    if len(left) * len(right) > MOST_TERMS:
        raise InputError(f"the formula multiplies out to more than {MOST_TERMS:,} terms")
    return _distinct(tuple(dict.fromkeys(a + b)) for a in left for b in right)


def _distinct(terms: Iterable[Term]) -> list[Term]:
    """a:b and b:a are one term, spelt as it first was."""
    first: dict[frozenset[Expression], Term] = {}
    for term in terms:
        first.setdefault(frozenset(term), term)
    return list(first.values())
