"""Runs the manual's examples. docs/testing.md says how to write one."""

import ast
import re
import shlex

import pytest

import nbtools as nb
from nbtools import cli
from nbtools import surgery as S
from nbtools.cli.flags import build_parser
from nbtools.session import exporting
from tests.checkpoints import real_session
from tests.docs.manual import PAGES, README, TUTORIAL, Block, blocks_of, commands_of, prose_of
from tests.models import exported, fingerprint

CODE = ("python", "sh")
BLOCKS = {page: [block for block in blocks_of(page) if block.language in CODE] for page in PAGES}
RUN = {page: run for page in PAGES if (run := [block for block in BLOCKS[page] if not block.excuse])}
NOT_RUN = [block for page in PAGES for block in BLOCKS[page] if block.excuse]


@pytest.fixture
def _shared_exports(monkeypatch):
    """A plain checkpoint or an untouched tiny model is exported once for the whole run. Any other is exported anew."""
    export, tiny, made = nb.export, nb.tiny, {}

    def remembered_tiny(name, **settings):
        model = tiny(name, **settings)
        if not settings:
            made[model] = name, fingerprint(model)
        return model

    def shared_export(model, **options):
        options = {name: value for name, value in options.items() if value is not None}
        with monkeypatch.context() as undone:
            undone.setattr(exporting, "export", export)
            if isinstance(model, str) and re.fullmatch(r"(?!out/)[\w-]+/[\w.-]+", model) and not options:
                return real_session(model)
            if model in made and made[model][1] == fingerprint(model) and set(options) <= {"layout", "opset"}:
                return exported(made[model][0], **options)[1]
            return export(model, **options)

    monkeypatch.setattr(exporting, "export", shared_export)
    monkeypatch.setattr("nbtools.models.registry.tiny", remembered_tiny)


def run_python(block, names):
    """As in a notebook, but every bare expression is shown. A comment `# => text` claims that it shows that text."""
    source = "\n" * (block.line - 1) + block.code
    for statement in ast.parse(source, block.page).body:
        claim = source.splitlines()[statement.end_lineno - 1].partition("# => ")[2]
        if isinstance(statement, ast.Expr):
            value = eval(compile(ast.Expression(statement.value), block.page, "eval"), names)
            assert claim in repr(value), f"{block.page.name}:{statement.lineno}"
            for hook in {"_repr_html_", "_repr_mimebundle_"} & set(dir(type(value))):
                getattr(value, hook)()
        else:
            assert not claim, "Only an expression shows something."
            exec(compile(ast.Module([statement], []), block.page, "exec"), names)


def run_shell(block):
    for program, *arguments in commands_of(block):
        assert program == "nbtools", f"{block}: put <!-- not run: why --> above a block with other programs."
        assert cli.main(arguments) == 0, f"{block}: nbtools {shlex.join(arguments)}"


@pytest.mark.hub
@pytest.mark.usefixtures("_shared_exports")
@pytest.mark.parametrize("page", RUN, ids=lambda page: page.stem)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    names = {} if page in (README, TUTORIAL) else {"nb": nb, "S": S, "s": nb.export("distilbert/distilgpt2")}
    monkeypatch.chdir(tmp_path)
    for block in RUN[page]:
        run_python(block, names) if block.language == "python" else run_shell(block)


@pytest.mark.parametrize("block", NOT_RUN, ids=str)
def test_a_block_that_is_not_run_parses_and_is_reported(block):
    if block.language == "python":
        ast.parse(block.code)
    else:
        for program, *arguments in commands_of(block):
            if program == "nbtools":
                build_parser().parse_args(arguments)
    pytest.skip(f"{block} is not run: {block.excuse}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_block_escapes(page):
    assert "```" not in prose_of(page), "Start a code block at the start of its line."
    assert {block.language for block in blocks_of(page)} <= {*CODE, "json", "text", ""}


@pytest.mark.parametrize(
    ("code", "error"), [("1 + 1  # => 3", AssertionError), ("x = 1  # => 1", AssertionError), ("nb.nothing", NameError)]
)
def test_a_wrong_example_fails(code, error):
    with pytest.raises(error):
        run_python(Block(README, 1, "python", code), {})
