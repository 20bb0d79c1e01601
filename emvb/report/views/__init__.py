"""The plots that suit each model without labels, in a module named like the model's own."""

from collections.abc import Iterator
from importlib import import_module

from emvb.report.page import Block
from emvb.report.results import Results


def section(results: Results) -> Iterator[Block]:
    model = results.problem.model
    if results.reference and not results.problem.joint().has_labels:
        package = type(model).__module__.split(".")
        name = package[2] if package[1] == "models" else model.name
        yield from import_module(f"{__name__}.{name}").section(results)
