"""The command line. Each command only calls the library."""

from __future__ import annotations

import io
import os
import pkgutil
import sys
from collections.abc import Sequence

from nbtools.base.errors import Error
from nbtools.base.paths import OverwriteError
from nbtools.cli.flags import parser as _parser

# What a shell reports of a program that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _NO_READER = 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can generate any character, and not every terminal has them all.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(**vars(_parser().parse_args(arguments)))
    except Error as error:
        message = error.advise("pass --overwrite") if isinstance(error, OverwriteError) else error
        print(f"nbtools: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("nbtools: Interrupted.", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # Or Python would complain as it flushes the rest on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _NO_READER


def _run(command: str, **options: object) -> int:
    """A command is imported only here, so that `--help` is quick and Ctrl-C is caught during the import too."""
    module = "convert_generation.command" if command == "convert-generation" else command
    has_passed = pkgutil.resolve_name(f"{__name__}.{module}:run")(**options)
    sys.stdout.flush()
    return 0 if has_passed else 1
