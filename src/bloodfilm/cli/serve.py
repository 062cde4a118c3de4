"""bloodfilm serve"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from bloodfilm.cli.common import DIRECTORY, FILE, print_text
from bloodfilm.cli.users import read_password
from bloodfilm.domain.accounts import Role

if TYPE_CHECKING:
    from bloodfilm.store.store import Store

_CERTIFICATE_NOTICE = """\
bloodfilm uses a certificate of its own, so each browser and phone warns that it does not know it.
Open the warning's details, and go on only if the certificate has this SHA-256 fingerprint:
  {fingerprint}
A certificate from your IT department (--certificate and --key) gives no warning."""


def _create_administrator(store: Store) -> None:
    from bloodfilm.services.staff.accounts import add_account

    print_text("This workspace has no administrator yet. Create that account now.")
    username = click.prompt("Username")
    name = click.prompt("Full name, as it stands on reports")
    add_account(store, username, name, Role.ADMINISTRATOR, read_password())


@click.command("serve")
@click.argument("out", type=DIRECTORY)
@click.option("--host", required=True, metavar="HOST", help="The address of this computer to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8443, show_default=True, metavar="N")
@click.option("--name", "host_name", help="The name by which other devices reach this computer. Default: HOST.")
@click.option("--certificate", type=FILE, help="The lab's certificate, as PEM. Default: one that bloodfilm makes.")
@click.option("--key", type=FILE, help="The certificate's private key, if it is in a file of its own.")
def command(out: Path, host: str, port: int, host_name: str | None, certificate: Path | None, key: Path | None) -> None:
    """The app for a lab's staff and phones, over HTTPS and with accounts. Ctrl+C stops.

    OUT is the workspace's folder, which is made if need be. The first start creates the administrator.
    """
    from bloodfilm.app.certificates import compute_fingerprint, ensure_certificate
    from bloodfilm.app.lab_server import check_certificate, choose_host_name, open_lab_server
    from bloodfilm.app.workspace import Workspace
    from bloodfilm.services.staff.accounts import list_administrators

    if key and not certificate:
        raise click.UsageError("--key needs --certificate")
    host_name = choose_host_name(host, host_name)
    certificate_path = certificate or ensure_certificate(host_name)
    check_certificate(certificate_path, key)
    with Workspace(out, create=True) as workspace:
        if not list_administrators(workspace.store):
            _create_administrator(workspace.store)
        with open_lab_server(workspace, host, port, host_name, certificate_path, key) as server:
            if not certificate:
                print_text(_CERTIFICATE_NOTICE.format(fingerprint=compute_fingerprint(certificate_path)), error=True)
            print(f"{workspace.public_url}/", flush=True)
            server.run([server.listener])
