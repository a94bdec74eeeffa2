"""The command line."""

import faulthandler
import gc
import io
import logging
import sys
from typing import Annotated

import typer
from typer import Option

import lmkiln
from lmkiln.cli import batch, bench, compile, doctor, export, inspect, lmdeploy, run, serve, terminal, verify
from lmkiln.cli.flags import CompilingCommand
from lmkiln.cli.serve_command import ServeCommand

log = logging.getLogger(__name__)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120},
)
app.command(cls=CompilingCommand)(compile.compile)
app.command(cls=CompilingCommand)(run.run)
app.command(cls=ServeCommand)(serve.serve)
app.command(cls=batch.BatchCommand)(batch.batch)
for command in (verify.verify, bench.bench, inspect.inspect, export.export, doctor.doctor):
    app.command()(command)
for name in lmdeploy.COMMANDS:
    any_arguments = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(name, hidden=True, add_help_option=False, context_settings=any_arguments)(lmdeploy.pointer(name))


def main() -> None:
    gc.set_threshold(50_000)  # at Python's 700, collections take a sixth of the time that torch takes to import
    terminal.show_logs()
    faulthandler.enable()  # a crash in a native library says where it happened
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="lmkiln")
    except lmkiln.Error as error:
        log.debug("The command failed.", exc_info=error)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"lmkiln {lmkiln.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile a Hugging Face language model once, and run it, checked, on many machines."""
