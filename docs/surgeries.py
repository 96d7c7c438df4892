"""Writes the catalogue in docs/surgeries.md from the surgeries' docstrings and signatures: python -m docs.surgeries"""

import re
from collections.abc import Iterator
from inspect import Parameter
from pathlib import Path

from nbtools import surgery as S
from nbtools.surgery.definition import SURGERIES, Definition

PAGE = Path(__file__).with_name("surgeries.md")
MARK = "<!-- The rest is made from the docstrings: python -m docs.surgeries -->\n"


def renewed(page: str) -> str:
    """`page` with all that follows its mark written anew."""
    definitions = [SURGERIES[name] for name in S.__all__ if name in SURGERIES]
    rows = [(f"[`{each.name}`](#{each.name})", each.promise, _paragraphs(each)[0]) for each in definitions]
    blocks = ["## The catalogue", _table(("Surgery", "Promise", "What it does"), rows)]
    blocks += [block for each in definitions for block in _section(each)]
    return page[: page.index(MARK)] + "\n".join([MARK, *(f"{block}\n" for block in blocks)])


def _section(definition: Definition) -> Iterator[str]:
    parameters = list(definition.__signature__.parameters.values())
    yield f"### {definition.name}"
    yield f"`S.{definition.name}({', '.join(map(_as_written, parameters))})`"
    yield from _paragraphs(definition)
    if named := [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]:
        yield _table(("Parameter", "Takes"), [(f"`{name}`", definition.parameters.accepted(name)) for name in named])


def _as_written(parameter: Parameter) -> str:
    return str(parameter.replace(annotation=parameter.empty))


def _paragraphs(definition: Definition) -> list[str]:
    # Outside backticks, Markdown would read the stars of a pattern as emphasis.
    return re.sub(r"(`[^`]*`)|\*", lambda found: found[1] or r"\*", str(definition.__doc__)).split("\n\n")


def _table(head: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
