"""bloodfilm review"""

from pathlib import Path

import click

from bloodfilm.cli.app import add_server_options, open_app
from bloodfilm.cli.common import DIRECTORY


@click.command("review")
@click.argument("out", metavar="OUT", type=DIRECTORY)
@add_server_options
def command(out: Path, no_browser: bool, port: int) -> None:
    """Open an analysis in the app, to check, correct and sign it. Ctrl+C stops."""
    open_app(out, no_browser, port)
