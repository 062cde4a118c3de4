"""bloodfilm data"""

from pathlib import Path

import click

from bloodfilm.cli.common import DIRECTORY, print_text
from bloodfilm.training.datasets import public

# These two take their splits from another set.
_DEPENDENCIES = {"pbc": "wbcatt", "bccd_cells": "bccd"}


def _print_dataset(name: str, entry: public.PublicSet) -> None:
    print_text(f"{name}: {entry.content}", "bold")
    origin = "a third party's copy, not the publishers' own" if entry.third_party else "the authors' repository"
    print_text(f"  Credit: {entry.credit}\n  Terms: {entry.terms}\n  From: github.com/{entry.repository}, {origin}")


@click.group("data", short_help="List and fetch the public data sets.")
def command() -> None:
    """The public data sets that the bundled model was trained and measured on."""


@command.command("list")
def list_sets() -> None:
    """List the sets, with their credit and terms."""
    for name, entry in public.load_catalogue().items():
        _print_dataset(name, entry)


@command.command("get")
@click.argument(
    "names", nargs=-1, required=True, metavar="NAME...", type=click.Choice([*public.load_catalogue(), "all"], False)
)
@click.option("-o", "--output", "out", type=DIRECTORY, default="data", show_default=True, metavar="DATA")
@click.option(
    "--from", "host", default=public.GITHUB, show_default=True, help="A mirror that holds OWNER/NAME repositories."
)
def get(names: tuple[str, ...], out: Path, host: str) -> None:
    """Download sets with git, and rebuild their fixed splits in DATA/cells.csv."""
    from bloodfilm.training.datasets import splits

    sets = public.load_catalogue()
    if Path(host).is_dir():
        host = str(Path(host).resolve())
    needed = [_DEPENDENCIES[name] for name in names if name in _DEPENDENCIES]
    for name in sets if "all" in names else dict.fromkeys([*names, *needed]):
        _print_dataset(name, sets[name])
        print_text(f"  {public.fetch_dataset(sets[name], out, host)} files")
    print_text(f"{splits.write_cell_table(out)} labelled cells in {out / 'cells.csv'}")
