"""Progress bars. They go to standard error, so standard output holds only results."""

from collections.abc import Callable, Collection, Iterator


def steps[T](
    items: Collection[T], description: str, enabled: bool, label: Callable[[T], str] | None = None
) -> Iterator[T]:
    """The items, counted off on a bar if `enabled`. `label` names the one being worked on."""
    if not enabled:
        yield from items
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True, force_jupyter=False)
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[label]}", markup=False),
        console=console,
        # A terminal is left clean. A log cannot be redrawn, so it gets the finished bar.
        transient=console.is_terminal,
        redirect_stdout=False,
    )
    with bar:
        task = bar.add_task(description, total=len(items), label="")
        for item in items:
            bar.update(task, label=label(item) if label else "")
            yield item
            bar.update(task, advance=1, label="")
