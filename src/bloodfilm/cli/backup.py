"""bloodfilm backup"""

from pathlib import Path

import click

from bloodfilm.cli.common import DIRECTORY, print_text


@click.command("backup")
@click.argument("out", type=DIRECTORY)
@click.option(
    "-o", "--output", "path", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The file to write."
)
def command(out: Path, path: Path) -> None:
    """Write a workspace to one verified file, even while it is in use."""
    from bloodfilm.services.maintenance.backup import create_backup
    from bloodfilm.store.store import Store

    with Store(out) as store:
        manifest = create_backup(store, path)
    print_text(f"Written to {path} and verified. Specimens: {manifest.specimen_count:,}.")
    if count := manifest.external_file_count:
        text = f"Original images outside the workspace are not in the backup: {count:,}. Their cells and reports are."
        print_text(text, "yellow", error=True)
