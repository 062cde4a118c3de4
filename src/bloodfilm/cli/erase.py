"""bloodfilm erase"""

from pathlib import Path

import click

from bloodfilm.cli.common import DIRECTORY, print_text


@click.command("erase")
@click.argument("out", type=DIRECTORY)
@click.option("--patient-id", default="", metavar="ID", help="Erase every film with this patient ID.")
@click.option("--specimen", "film_names", multiple=True, metavar="NAME", help="Erase a film without an ID. Repeatable.")
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
def command(out: Path, patient_id: str, film_names: tuple[str, ...], yes: bool) -> None:
    """Erase one patient from a workspace, with photos and signed reports. It cannot be undone."""
    from bloodfilm.services.maintenance import erasing
    from bloodfilm.store.store import Store

    if not patient_id and not film_names:
        raise click.UsageError("give --patient-id or --specimen")
    with Store(out) as store:
        if erasing.finish_erasure(store):
            print_text("Finished an erasure that was interrupted.")
        plan = erasing.plan_erasure(store, patient_id, film_names)
        for film in plan.films:
            print_text(f"To erase: {' · '.join(filter(None, (film.name, film.patient_name, film.patient_id)))}")
        for film in plan.refiled_films:
            print_text(f"To clear from the history of: {film.name}, which is now another patient's")
        print_text(f"Files to delete: {len(plan.deleted_paths):,}. Undelivered messages: {plan.undelivered_count:,}.")
        if not yes:
            click.confirm("This cannot be undone. Erase?", abort=True)
        mentions = erasing.erase_patient(store, plan)
    print_text("Erased. Earlier backups, exports and the lab's system still hold this patient.")
    for directory in plan.external_directories:
        print_text(f"Original images outside the workspace were not deleted: {directory}", "yellow", error=True)
    for mention in mentions:
        print_text(f"The name or an ID is still in {mention}", "yellow", error=True)
    if mentions:
        raise click.exceptions.Exit(1)
