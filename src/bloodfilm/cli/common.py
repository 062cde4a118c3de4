"""Options and terminal output that commands share."""

import logging
import os
import shlex
import subprocess
from collections.abc import Callable, Generator, Iterable
from contextlib import contextmanager
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bloodfilm.io import progress

DIRECTORY = click.Path(file_okay=False, path_type=Path)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING = click.Path(exists=True, path_type=Path)

white_option = click.option("--white", multiple=True, metavar="CLASS", help="A class of your own that is a white cell.")
model_option = click.option(
    "--model", type=DIRECTORY, metavar="MODEL", help="A model folder. Default: the bundled model."
)
root_option = click.option(
    "--root", type=DIRECTORY, help="The folder that the paths in LABELS start from. Default: the CSV's."
)
scale_option = click.option(
    "--um-per-px", type=float, metavar="X", help="µm per pixel. Default: from the file or the red cells."
)


def _enable_logging(context: click.Context, option: click.Parameter, verbose: bool) -> None:
    if verbose:
        logging.basicConfig(format="%(asctime)s %(name)s: %(message)s", force=True)
        logging.getLogger("bloodfilm").setLevel(logging.DEBUG)


verbose_option = click.option(
    "-v",
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=_enable_logging,
    help="Say what is being done, step by step.",
)


def create_output_option(metavar: str, description: str) -> Callable:
    return click.option("-o", "--output", "out", type=DIRECTORY, required=True, metavar=metavar, help=description)


def print_text(text: str, style: str = "", error: bool = False) -> None:
    """Print `text` literally: without markup, control characters or line wrapping."""
    printable = "".join(character if character.isprintable() or character == "\n" else "?" for character in text)
    Console(stderr=error, soft_wrap=True).print(Text(printable, style))


def quote_path(path: Path) -> str:
    """Return `path` quoted for the shell."""
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(str(path))


def show_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(box=None, header_style="dim", padding=(0, 1))
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if not index or name == "First flag" else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(value)) for value in row))
    Console().print(table)


@contextmanager
def track_progress(description: str, total: float) -> Generator[Callable[[float], None]]:
    """Yields a function that advances the bar, which shows only on a terminal."""
    done = 0.0

    def advance(increment: float) -> None:
        nonlocal done
        done += increment
        update_progress(done, total)

    with progress.show_progress_bar(description) as update_progress:
        yield advance
