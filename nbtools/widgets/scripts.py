"""Bundle a widget's JavaScript into one module: a widget has no URL that it could import the others from."""

from __future__ import annotations

import os
import re
from pathlib import Path

_RELATIVE_IMPORT = re.compile(r'^import .* from "(\.\.?/.*)";\n', re.MULTILINE)


def bundle_script(name: str) -> str:
    """Join a module, named by its path in this package, with those that it imports. They share one namespace."""
    sources: dict[Path, str] = {}

    def add(file: Path) -> None:
        if file not in sources:
            source = file.read_text(encoding="utf-8")
            for imported in _RELATIVE_IMPORT.findall(source):
                add(Path(os.path.normpath(file.parent / imported)))
            sources[file] = _RELATIVE_IMPORT.sub("", source)

    add(Path(__file__).parent / name)
    return "\n".join(sources.values())
