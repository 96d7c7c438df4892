from __future__ import annotations

import argparse
import sys

from nbtools.base.display import present
from nbtools.base.errors import Error
from nbtools.base.paths import as_path
from nbtools.session import opening
from nbtools.session.report import write_document

ABOUT = "Say what changed between two ONNX files or saved folders."


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", help="an .onnx file, or a folder that nbtools saved")
    parser.add_argument("after", help="another one")
    parser.add_argument("-o", "--output", metavar="FILE.html", help="also write an offline page with Netron panes")


def run(before: str, after: str, output: str | None) -> bool:
    page = None if output is None else as_path(output, "file")
    if page is not None and page.suffix == ".onnx":
        raise Error(f"-o names the HTML page to write, and {page} would be lost. Give a name that ends in .html.")
    first, second = (as_path(each, "saved folder or an .onnx file") for each in (before, after))
    diff = opening.diff(first, second)
    print(diff)
    if page is not None:
        write_document(present("document", [diff.view()], f"From {first.name} to {second.name}"), page)
        print(f"Wrote {page}", file=sys.stderr)
    return True
