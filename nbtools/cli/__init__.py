"""The command line. Each command is the function `run` in the module of its name, and only calls the library."""

from __future__ import annotations

import atexit
import gc
import io
import os
import pkgutil
import sys
from collections.abc import Sequence

from nbtools.base.errors import Error
from nbtools.base.paths import OverwriteError
from nbtools.cli.flags import build_parser

# The exit codes that a shell reports for a program ended by SIGINT and by SIGPIPE.
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments` name (by default those of the process), and return its exit code."""
    if arguments is None:
        # Python's last garbage collections would take two seconds beside torch. Only the process's owner may skip them,
        # since they also close the files that a script has left open.
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can generate any character, and not every terminal has them all.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run_command(**vars(build_parser().parse_args(arguments)))
    except Error as error:
        message = error.advise("pass --overwrite") if isinstance(error, OverwriteError) else error
        print(f"nbtools: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("nbtools: Interrupted.", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # Without this, Python would print another error when it flushes stdout on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE


def _run_command(command: str, **options: object) -> int:
    """Import a command and run it. Importing this late keeps `--help` quick, and catches Ctrl-C during the import."""
    module = "convert_generation.command" if command == "convert-generation" else command
    has_passed = pkgutil.resolve_name(f"{__name__}.{module}:run")(**options)
    sys.stdout.flush()
    return 0 if has_passed else 1
