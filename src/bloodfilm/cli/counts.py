"""bloodfilm counts"""

from pathlib import Path

import click

from bloodfilm.cli.common import DIRECTORY, print_text


@click.command("counts")
@click.argument("out", type=DIRECTORY)
@click.option("--listen", default="", metavar="IP:PORT", help="Accept HL7 over MLLP at this address.")
@click.option("--sender", "senders", multiple=True, metavar="IP", help="An analyser that may send. Repeatable.")
@click.option("--watch", type=DIRECTORY, help="A folder into which the analyser writes HL7 files or sheets.")
@click.option("--unit", "units", type=(str, str), multiple=True, metavar="FIELD UNIT", help="Such as: --unit hb g/dL")
@click.option("--off", is_flag=True, help="Take no counts from the analyser.")
def command(
    out: Path, listen: str, senders: tuple[str, ...], watch: Path | None, units: tuple[tuple[str, str], ...], off: bool
) -> None:
    """Show or replace the settings by which a running app takes the analyser's counts."""
    from bloodfilm.services.analyser.receiving import set_analyser_settings
    from bloodfilm.store.connections import AnalyserSettings
    from bloodfilm.store.store import Store

    settings = AnalyserSettings(listen, senders, str(watch.absolute()) if watch else "", dict(units))
    if (off or not (listen or watch)) and settings != AnalyserSettings():
        raise click.UsageError("give --listen or --watch, with their options; or --off alone")
    with Store(out) as store:
        if off or listen or watch:
            set_analyser_settings(store, settings)
        settings = store.connections.get_settings().analyser
        listener = f"{settings.listen_address}, for {', '.join(settings.senders)}" if settings.listen_address else "off"
        print_text(f"Listener: {listener}\nWatched folder: {settings.directory or 'none'}")
        print_text(f"Results without a film: {store.analyser_results.count_waiting():,}")
        for specimen_id, note in store.analyser_results.get_notes().items():
            print_text(f"{store.specimens.get(specimen_id).name}: {note}")
