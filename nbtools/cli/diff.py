"""`nbtools diff`: print what changed between two files or folders, on disk or on the hub."""

from __future__ import annotations

import sys

from nbtools.base.display import present
from nbtools.base.paths import as_path
from nbtools.graph.digests import hash_items
from nbtools.session import opening
from nbtools.session.report import check_destination, write_document


def run(before: str, after: str, output: str | None, overwrite: bool) -> bool:
    """Print the diff, and write it as an HTML page if `output` is given. A difference is not a failure."""
    page = None if output is None else as_path(output, "file")
    if page is not None:
        check_destination(page)
    sessions = opening.load(before), opening.load(after)
    diff = opening.diff(*sessions)
    print(diff)
    if page is not None:
        subject = hash_items(session.lineage.fingerprint for session in sessions)
        first, second = (session.bundle.opened_from for session in sessions)
        document = present("document", [diff.view()], f"From {first} to {second}")
        write_document(document, page, subject, overwrite)
        print(f"Wrote {page}", file=sys.stderr)
    return True
