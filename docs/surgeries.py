"""Write the catalogue in docs/surgeries.md from the surgeries' docstrings and signatures: python -m docs.surgeries"""

import re
from collections.abc import Iterator
from inspect import Parameter
from pathlib import Path

from nbtools.session.catalogue import group_surgeries
from nbtools.surgery.definition import Definition

PAGE = Path(__file__).with_name("surgeries.md")
MARK = "<!-- The rest is made from the docstrings: python -m docs.surgeries -->\n"


def renewed(page: str) -> str:
    """Return `page` with everything after `MARK` regenerated."""
    groups = {purpose: group for purpose, group in group_surgeries().items() if group[0].is_built_in}
    rows = [(purpose, ", ".join(map(_link_surgery, group))) for purpose, group in groups.items()]
    blocks = ["## The catalogue", _render_table(("Purpose", "Surgeries"), rows)]
    for purpose, group in groups.items():
        blocks += [f"## {purpose}", *(block for each in group for block in _render_surgery(each))]
    return page[: page.index(MARK)] + "\n".join([MARK, *(f"{block}\n" for block in blocks)])


def _link_surgery(definition: Definition) -> str:
    return f"[`{definition.name}`](#{definition.name})"


def _render_surgery(definition: Definition) -> Iterator[str]:
    parameters = list(definition.__signature__.parameters.values())
    yield f"### {definition.name}"
    yield f"`S.{definition.name}({', '.join(map(_format_parameter, parameters))})` ({definition.promise})"
    yield from _split_description(definition)
    if parameters:
        rows = [_describe_parameter(definition, each) for each in parameters]
        yield _render_table(("Parameter", "Takes", "Meaning"), rows)


def _describe_parameter(definition: Definition, parameter: Parameter) -> tuple[str, ...]:
    meaning = _escape_stars(definition.parameter_docs.get(parameter.name, ""))
    if parameter.kind is parameter.VAR_KEYWORD:
        return f"`**{parameter.name}`", "keyword arguments", meaning
    return f"`{parameter.name}`", definition.parameters.describe(parameter.name), meaning


def _format_parameter(parameter: Parameter) -> str:
    return str(parameter.replace(annotation=parameter.empty))


def _split_description(definition: Definition) -> list[str]:
    return _escape_stars(definition.description).split("\n\n")


def _escape_stars(text: str) -> str:
    """Escape the stars outside backticks, which Markdown would read as emphasis."""
    return re.sub(r"(`[^`]*`)|\*", lambda found: found[1] or r"\*", text)


def _render_table(head: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (head, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
