"""bloodfilm restore"""

from pathlib import Path

import click

from bloodfilm.cli.common import FILE, create_output_option, print_text, quote_path


@click.command("restore")
@click.argument("path", metavar="FILE", type=FILE)
@create_output_option("OUT", "A new or empty folder.")
def command(path: Path, out: Path) -> None:
    """Verify a backup, and make a workspace from it."""
    from bloodfilm.services.maintenance.backup import restore_backup
    from bloodfilm.store.store import Store

    manifest = restore_backup(path, out)
    print_text(f"Restored the backup of {manifest.time} to {out}. Specimens: {manifest.specimen_count:,}.")
    with Store(out) as store:
        if store.connections.is_paused():
            print_text(
                "Delivery, the analyser and scheduled backups are paused. Once the original is out of use, run: "
                f"bloodfilm delivery resume {quote_path(out)}"
            )
