"""The command line: a file per command, with heavy imports inside the command."""

import gc
import importlib
import logging
import os
import sys
from typing import Any

import click

from bloodfilm.cli.common import verbose_option
from bloodfilm.domain.errors import BloodfilmError
from bloodfilm.domain.version import __version__

COMMANDS = (
    "app",
    "serve",
    "users",
    "analyze",
    "demo",
    "review",
    "specimens",
    "export",
    "import",
    "delivery",
    "counts",
    "backup",
    "restore",
    "erase",
    "calibration",
    "validate",
    "explain",
    "flags",
    "evaluate",
    "adapt",
    "annotate",
    "train",
    "compare",
    "data",
    "rebuild",
)
_MODULES = {"import": "import_", "analyse": "analyze"}  # where it is not the command's name
_OBJECTS_PER_COLLECTION = 50_000  # Python's default collects many times during the imports, which leave no garbage
_TRAIN_EXTRA = ("torch", "timm", "accelerate", "onnx", "safetensors", "skimage", "transformers")


class CommandError(click.ClickException):
    exit_code = 2


class LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (*COMMANDS, *_MODULES):
            return None
        command = importlib.import_module(f"bloodfilm.cli.{_MODULES.get(cmd_name, cmd_name)}").command
        has_option = any(option.name == "verbose" for option in command.params)
        return command if has_option else verbose_option(command)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BloodfilmError as error:
            raise CommandError(str(error)) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            raise CommandError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from error
        except MemoryError as error:
            raise CommandError("out of memory") from error
        except KeyboardInterrupt:
            ctx.exit(130)
        except ModuleNotFoundError as error:
            if error.name not in _TRAIN_EXTRA:
                raise
            raise CommandError("this needs the train extra: install bloodfilm[train]") from error


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
@verbose_option
def group() -> None:
    """Find, outline, type and count the cells of stained blood films. For research and teaching."""


def main() -> None:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    # Images are worked on side by side; idle BLAS threads would only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Libraries remark on damaged files in their own words; ours name the cause. --verbose shows theirs too.
    logging.captureWarnings(True)
    logging.basicConfig(handlers=[logging.NullHandler()])
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # ty: ignore[missing-union-attribute]
    group(prog_name="bloodfilm")
