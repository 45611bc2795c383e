"""The command line: parse, call, print. Commands import their work lazily, to keep `--help` instant."""

from freqseg.cli.app import main

__all__ = ["main"]
