"""bloodfilm users"""

import sys
from pathlib import Path

import click

from bloodfilm.cli.common import DIRECTORY, print_text, show_table
from bloodfilm.domain.accounts import Role

out_argument = click.argument("out", type=DIRECTORY)
username_argument = click.argument("username")


def read_password() -> str:
    """Ask twice on a terminal, or else read one line of standard input. An argument would stay in the shell history."""
    if sys.stdin.isatty():
        return click.prompt("Password, of 12 characters or more", hide_input=True, confirmation_prompt=True)
    return sys.stdin.readline().rstrip("\r\n")


@click.group("users")
def command() -> None:
    """The accounts of `bloodfilm serve`. Changes apply at once, also while it runs."""


@command.command("add")
@out_argument
@username_argument
@click.option("--name", help="The full name, as it stands on reports. Default: USERNAME.")
@click.option("--role", type=click.Choice([role.value for role in Role]), default="scientist", show_default=True)
def add_user(out: Path, username: str, name: str | None, role: str) -> None:
    """Add an account. Asks for its password, or reads it from standard input."""
    from bloodfilm.app.workspace import open_store
    from bloodfilm.services.staff.accounts import add_account

    with open_store(out, create=True) as store:
        account = add_account(store, username, name or username, Role(role), read_password())
    print_text(f"Added {account.username}: {account.name}, {account.role}.")


@command.command("list")
@out_argument
def list_users(out: Path) -> None:
    """List the accounts."""
    from bloodfilm.store.store import Store

    with Store(out) as store:
        rows = [
            (account.username, account.name, account.role, "disabled" if account.is_disabled else "active")
            for account in store.accounts.list_all()
        ]
    show_table(("Username", "Name", "Role", "State"), rows)


def _set_disabled(out: Path, username: str, is_disabled: bool) -> None:
    from bloodfilm.services.staff.accounts import update_account
    from bloodfilm.store.store import Store

    with Store(out) as store:
        account = update_account(store, username, is_disabled=is_disabled)
    print_text(f"{account.name} can {'no longer ' if is_disabled else ''}sign in.")


@command.command("disable")
@out_argument
@username_argument
def disable_user(out: Path, username: str) -> None:
    """Sign a person out and stop them signing in. Their name stays on what they did."""
    _set_disabled(out, username, True)


@command.command("enable")
@out_argument
@username_argument
def enable_user(out: Path, username: str) -> None:
    """Let a disabled account sign in again."""
    _set_disabled(out, username, False)


@command.command("password")
@out_argument
@username_argument
def reset_password(out: Path, username: str) -> None:
    """Replace a forgotten password, and sign the person out."""
    from bloodfilm.services.staff.accounts import get_account, set_password
    from bloodfilm.store.store import Store

    with Store(out) as store:
        account = get_account(store, username)
        set_password(store, account.username, read_password())
    print_text(f"{account.name} has a new password.")
