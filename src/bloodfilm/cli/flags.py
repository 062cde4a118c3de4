"""bloodfilm flags"""

from typing import TextIO

import click

from bloodfilm.cli.common import print_text


@click.command("flags", short_help="Print the default flag rules, to edit.")
@click.option("-o", "--output", "out", type=click.File("x", "utf-8"), default="-", help="A new file to write them to.")
def command(out: TextIO) -> None:
    """Print the default flag rules and red-cell grades, to edit and pass to `analyze --flags`."""
    from bloodfilm.services.review.lab_settings import build_default_rules_text

    click.echo(build_default_rules_text(), out, nl=False)
    if out.name != "<stdout>":
        print_text(f"Written to {out.name}")
