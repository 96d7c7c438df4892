"""The command line. Each command only calls the library."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from nbtools.base.errors import Error
from nbtools.cli import check, convert_generation, diff, export

_COMMANDS = {"export": export, "check": check, "diff": diff, "convert-generation": convert_generation}


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        return 0 if _COMMANDS[options.pop("command")].run(**options) else 1
    except Error as error:
        print(f"nbtools: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nbtools", description="Tools for ONNX files that need no notebook.")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.declare(commands.add_parser(name, help=command.ABOUT, description=command.ABOUT))
    return parser
