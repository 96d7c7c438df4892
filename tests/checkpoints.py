"""Exports of real checkpoints that the tests share. Each takes up to half a minute, so it is made once."""

import os
from pathlib import Path

from filelock import FileLock

import nbtools as nb
from nbtools.bundle.storage.manifest import MANIFEST
from nbtools.conversion.loading.model import load_reference
from nbtools.models.registry import load_families


def real_session(hub_id):
    """A fresh session, on one thread, since the test processes fill the cores already."""
    session = nb.load(_save_once(hub_id, lambda: nb.export(hub_id)))
    session.configure(threads=1)
    return session


def real_export(hub_id):
    """A new, finished export, for tests of a session that was never saved. `real_session` then needs none."""
    export = nb.stepwise(hub_id)
    export.finish()
    _save_once(hub_id, export.finish)
    return export


def _save_once(hub_id, create_session):
    folder = Path(os.environ["NBTOOLS_TEST_EXPORTS"], hub_id.replace("/", "--"))
    with FileLock(f"{folder}.lock"):
        if not (folder / MANIFEST).exists():
            create_session().save(folder)
    return folder


def real(hub_id):
    """The PyTorch model, and a fresh session on its export."""
    session = real_session(hub_id)
    return pytorch_model(hub_id, session.bundle.origin.task), session


def pytorch_model(source, task):
    return load_reference(source, load_families().values(), task)
