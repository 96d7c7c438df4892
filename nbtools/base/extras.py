"""Packages that only one family needs."""

from __future__ import annotations

from importlib.util import find_spec

from nbtools.base.errors import Error


def require(package: str, extra: str, purpose: str) -> None:
    if find_spec(package.replace("-", "_")) is None:
        raise Error(
            f"{purpose} needs the package {package}, which is not installed. Run `pip install {package}`, or "
            f'`pip install ".[{extra}]"` in the folder of nbtools, and restart the kernel.'
        )
