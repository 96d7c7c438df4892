"""`nbtools check`: a saved folder against its PyTorch model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from nbtools.base.errors import Error
from nbtools.parity.result import Parity
from nbtools.render.page import printable
from nbtools.session import opening
from nbtools.session.session import Session


def run(folder: str, reference: str | None, max_kl: float | None) -> bool:
    if folder.endswith(".onnx") and Path(folder).is_file():
        raise Error(f"{folder} is one graph, which does not say what its inputs are for. Name the saved folder.")
    session = opening.load(folder)
    if reference is None and session.bundle.origin.hub_id is None:
        raise Error(f"{folder} records no hub id to compare with. Name its model with --reference.")
    for failure in session.failures:
        print(f"Recorded in {folder}: {printable(str(failure))}")
    return passes(session, reference, max_kl)


def passes(session: Session, reference: str | None, max_kl: float | None) -> bool:
    parity = session.parity(reference=reference, **({} if max_kl is None else {"max_kl": max_kl}))
    print(parity)
    return is_right(session, parity)


def is_right(session: Session, parity: Parity, prompts: Any = None, **settings: Any) -> bool:
    """A difference that `generation_op` states is no failure, if it is the only one."""
    from nbtools.cli.convert_generation.control import account_for, is_open_to_excuse

    if not is_open_to_excuse(session, parity):
        return parity.ok
    is_known, account = account_for(session, parity, prompts, **settings)
    print(account)
    return is_known
