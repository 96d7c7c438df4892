from __future__ import annotations

import argparse

from nbtools.base.errors import Error
from nbtools.session import opening
from nbtools.session.session import Session

ABOUT = "Compare a saved folder with its PyTorch model. The exit code is 1 if parity fails."


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder that nbtools saved")
    about = "a hub id or a checkpoint's folder; by default the hub id and revision that DIR records"
    parser.add_argument("--reference", metavar="MODEL", help=about)
    declare_budget(parser)


def declare_budget(parser: argparse.ArgumentParser) -> None:
    about = "the KL that a lossy model may have, in nats for each position (default: 0.05)"
    parser.add_argument("--max-kl", type=float, metavar="NATS", help=about)


def run(folder: str, reference: str | None, max_kl: float | None) -> bool:
    session = opening.load(folder)
    if reference is None and session.bundle.origin.hub_id is None:
        raise Error(f"{folder} records no hub id to compare with. Name its model with --reference.")
    return passes(session, reference, max_kl)


def passes(session: Session, reference: str | None, max_kl: float | None) -> bool:
    parity = session.parity(reference=reference, **({} if max_kl is None else {"max_kl": max_kl}))
    print(parity)
    return parity.ok
