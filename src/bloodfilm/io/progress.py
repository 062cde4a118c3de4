"""A progress bar, for a terminal or a notebook."""

from collections.abc import Callable, Generator
from contextlib import contextmanager

from rich.console import Console


@contextmanager
def show_progress_bar(description: str, always: bool = False) -> Generator[Callable[[float, float], None]]:
    """Yield a callback of (completed, total). Unless `always`, the bar is shown only on a terminal."""
    console = Console(stderr=True)
    if not (always or console.is_terminal):
        yield lambda completed, total: None
        return
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=not always) as bar:
        task = bar.add_task(description, total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)
