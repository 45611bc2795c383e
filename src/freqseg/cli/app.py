"""The table of commands, and the entry point."""

import gc
import signal
import sys
from typing import Annotated

import typer

from freqseg.cli.commands import evaluate, pages, predict, study, train
from freqseg.cli.heap import freeze_heap
from freqseg.errors import FreqsegError, format_os_error

app = typer.Typer(
    help="Train medical image segmentation on one hospital's scans so that it holds up at others.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # They would print local variables, such as image headers.
)

for command in (
    train.demo,
    train.train,
    predict.predict,
    predict.collect,
    evaluate.evaluate,
    evaluate.compare,
    study.study,
    predict.export,
    pages.inspect,
    pages.report,
):
    app.command()(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"freqseg {version('freqseg')}")
        raise typer.Exit


@app.callback()
def configure_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    from freqseg.cli.console import print_warnings

    context.with_resource(print_warnings())


def main() -> None:
    # A scheduler's SIGTERM unwinds like Ctrl-C, so that half-written temporary files are removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    gc.set_threshold(20_000)  # At the default, collecting torch's objects slows every start.
    try:
        app(prog_name="freqseg")
    except FreqsegError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {format_os_error(error)}.")
    finally:
        freeze_heap()
