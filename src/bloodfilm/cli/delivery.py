"""bloodfilm delivery"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from bloodfilm.cli.common import DIRECTORY, print_text
from bloodfilm.domain.errors import BloodfilmError

if TYPE_CHECKING:
    from bloodfilm.store.connections import Destination
    from bloodfilm.store.store import Store

out_argument = click.argument("out", type=DIRECTORY)


def _open_store(out: Path) -> Store:
    from bloodfilm.store.store import Store

    return click.get_current_context().with_resource(Store(out))


def _get_destination(store: Store) -> Destination:
    if (destination := store.connections.get_settings().destination) is None:
        raise BloodfilmError("no destination is set; see `bloodfilm delivery set --help`")
    return destination


def _print_statuses(store: Store) -> None:
    """Exit with 1 if a message is pending."""
    from bloodfilm.services.delivery.sending import get_statuses

    destination = store.connections.get_settings().destination
    print_text(f"Destination: {destination.kind} {destination.address}" if destination else "No destination is set.")
    if store.connections.is_paused():
        print_text("Paused, because this workspace was moved or restored; see `bloodfilm delivery resume --help`.")
    for specimen_id, status in get_statuses(store).items():
        print_text(f"{store.specimens.get(specimen_id).name}: {status.text}")
    if store.deliveries.list_pending():
        raise click.exceptions.Exit(1)
    print_text("No message is waiting.")


@click.group("delivery")
def command() -> None:
    """Send signed results to the lab's system. A running app sends them by itself."""


@command.command("set")
@out_argument
@click.argument("kind", type=click.Choice(["mllp", "fhir", "hl7-directory", "fhir-directory"]))
@click.argument("address")
@click.option("--patient-id-system", default="", metavar="URI", help="For FHIR: the system of your patient IDs.")
@click.option("--accession-system", default="", metavar="URI", help="For FHIR: the system of your accessions.")
@click.option("--ask-authorization", is_flag=True, help="For a FHIR server: prompt for the Authorization header.")
def set_destination(out: Path, kind: str, address: str, ask_authorization: bool, **systems: str) -> None:
    """Set the destination. ADDRESS is HOST:PORT, a base URL or a folder."""
    from bloodfilm.services.delivery import sending
    from bloodfilm.store.connections import Destination, DestinationKind

    store = _open_store(out)
    address = str(Path(address).absolute()) if kind.endswith("directory") else address
    authorization = click.prompt("Authorization", hide_input=True) if ask_authorization else ""
    sending.set_destination(store, Destination(DestinationKind(kind), address, authorization=authorization, **systems))
    print_text(f"Results that are signed from now on go to {address}.")


@command.command("off")
@out_argument
def unset_destination(out: Path) -> None:
    """Stop sending. Undelivered messages stay in the queue."""
    from bloodfilm.services.delivery import sending

    sending.set_destination(_open_store(out), None)


@command.command("test")
@out_argument
def send_test_message(out: Path) -> None:
    """Send a test message, which has no patient."""
    from bloodfilm.services.delivery import sending

    store = _open_store(out)
    sending.send_test_message(store, destination := _get_destination(store))
    print_text(f"{destination.address} accepted the test message.")


@command.command("send")
@out_argument
@click.option("--earlier", is_flag=True, help="Also send the films that were signed before a destination was set.")
def send_pending(out: Path, earlier: bool) -> None:
    """Try each waiting message now. Exits with 1 if any is left."""
    from bloodfilm.services.delivery.sending import deliver_pending

    _get_destination(store := _open_store(out))
    if earlier:
        store.deliveries.release_held()
    deliver_pending(store)
    _print_statuses(store)


@command.command("status")
@out_argument
def show_status(out: Path) -> None:
    """List what is not delivered, and why. Exits with 1 if a message is waiting."""
    _print_statuses(_open_store(out))


@command.command("resume")
@out_argument
def resume_connections(out: Path) -> None:
    """Resume delivery, the analyser and backups in a moved or restored workspace."""
    _open_store(out).connections.resume()
