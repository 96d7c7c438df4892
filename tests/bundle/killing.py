"""Run as a program: for n = 0, 1, ..., fork a save over a copy of a folder, and kill it before its n-th change.

It runs apart from pytest, since a process with PyTorch's threads must not fork.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbtools as nb
from nbtools.graph.io import writing


def die_at(moment):
    changes = itertools.count()

    def listen(event, args):
        is_write = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in ("os.rename", "os.remove", "os.rmdir")) and next(changes) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(listen)


def main(start, later, copies, target="onnxruntime", most_embedded_bytes=writing.MOST_EMBEDDED_BYTES):
    writing.MOST_EMBEDDED_BYTES = int(most_embedded_bytes)
    session = nb.load(later)
    # One whole save imports and builds what each child would otherwise have to.
    with TemporaryDirectory() as scratch:
        session.save(shutil.copytree(start, Path(scratch, "copy")), target=target, overwrite=True)
    for moment in itertools.count():
        folder = shutil.copytree(start, Path(copies, f"{moment:03}"))
        if not (child := os.fork()):
            die_at(moment)
            session.save(folder, target=target, overwrite=True)
            os._exit(0)
        if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
            sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
