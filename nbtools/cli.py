"""The command line. Each command only calls the library."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from nbtools.base.display import present
from nbtools.base.errors import Error
from nbtools.base.paths import as_path
from nbtools.session import opening
from nbtools.session.report import write_document


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except Error as error:
        print(f"nbtools: {error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nbtools", description="Tools for ONNX files that need no notebook.")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)

    about = "Say what changed between two ONNX files or saved folders."
    diff = commands.add_parser("diff", help=about, description=about)
    diff.add_argument("before", help="an .onnx file, or a folder that nbtools saved")
    diff.add_argument("after", help="another one")
    diff.add_argument("-o", "--output", metavar="FILE.html", help="also write an offline page with Netron panes")
    diff.set_defaults(run=_diff)
    return parser


def _diff(options: argparse.Namespace) -> None:
    page = None if options.output is None else as_path(options.output, "file")
    if page is not None and page.suffix == ".onnx":
        raise Error(f"-o names the HTML page to write, and {page} would be lost. Give a name that ends in .html.")
    before, after = (as_path(each, "saved folder or an .onnx file") for each in (options.before, options.after))
    diff = opening.diff(before, after)
    print(diff)
    if page is not None:
        write_document(present("document", [diff.view()], f"From {before.name} to {after.name}"), page)
        print(f"Wrote {page}", file=sys.stderr)
