"""bloodfilm app"""

from collections.abc import Callable
from pathlib import Path

import click

from bloodfilm.cli.common import DIRECTORY


def add_server_options(command: Callable) -> Callable:
    no_browser = click.option("--no-browser", is_flag=True, help="Only print the address.")
    port = click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: the workspace's usual port.")
    return no_browser(port(command))


def open_app(out: Path, no_browser: bool, port: int, create: bool = False) -> None:
    """Print the address, open it in a browser, and serve until Ctrl+C."""
    import threading
    import webbrowser

    from bloodfilm.app.server import serve

    def show_url(url: str) -> None:
        print(url, flush=True)
        if not no_browser:
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()

    serve(out, port, show_url, create)


@click.command("app")
@click.argument("out", metavar="[OUT]", type=DIRECTORY, required=False)
@add_server_options
def command(out: Path | None, no_browser: bool, port: int) -> None:
    """The whole job in your browser, from photos to a signed report. Ctrl+C stops.

    OUT is the workspace's folder, which is made if need be. Default: one in your own data folder.
    """
    from bloodfilm.io.user_data import get_data_directory

    open_app(out or get_data_directory() / "workspace", no_browser, port, create=True)
