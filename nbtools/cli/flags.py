"""The commands and their flags. Each command is the function `run` in the module of its name."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from importlib import metadata
from itertools import takewhile
from typing import Any

from nbtools.cli.convert_generation import flags as generation_flags

_FAILS = "The exit code is 1 if parity fails."


def parser() -> ArgumentParser:
    top = ArgumentParser(prog="nbtools", description="Take a transformers model to verified, fast ONNX.")
    top.add_argument("--version", action="version", version=f"nbtools {_version()}")
    commands = top.add_subparsers(title="commands", dest="command", required=True, parser_class=_Command)
    for name, (declare, about) in _COMMANDS.items():
        declare(commands.add_parser(name, help=about, description=about))
    return top


class _Command(ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Namespace, list[str]]:  # type: ignore[override]
        """Jupyter's flags are cut off unread, or the 9000 of `--port 9000` would be taken for the folder."""
        if self.get_default("jupyter_flags") is None or {"-h", "--help"} & set(args):
            return super().parse_known_args(args, namespace)
        own = list(takewhile(lambda word: not word.startswith("-"), args))
        return super().parse_known_args(own, Namespace(jupyter_flags=args[len(own) :]))


def _version() -> str:
    try:
        return metadata.version("onnx-nbtools")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _lab(command: ArgumentParser) -> None:
    about = "where your copies of the notebooks are kept (default: %(default)s)"
    command.add_argument("folder", metavar="DIR", nargs="?", default="nbtools-notebooks", help=about)
    command.set_defaults(jupyter_flags=[])
    command.epilog = "Flags after DIR go to JupyterLab, such as --no-browser or --port 9000."


def _export(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a hub id, or a checkpoint's folder")
    command.add_argument("-o", "--output", metavar="DIR", required=True, help="the folder to save to")
    command.add_argument("--recipe", metavar="FILE", help="a recipe.json, or a saved folder that holds one")
    command.add_argument("--task", help="the task, where the checkpoint does not tell it")
    command.add_argument("--revision", help="a branch, tag or commit of the hub id")
    _overwrite(command, "DIR")
    _budget(command)


def _check(command: ArgumentParser) -> None:
    command.add_argument("folder", metavar="DIR", help="a folder that nbtools saved")
    about = "a hub id or a checkpoint's folder; by default the hub id and revision that DIR records"
    command.add_argument("--reference", metavar="MODEL", help=about)
    _budget(command)


def _diff(command: ArgumentParser) -> None:
    command.add_argument("before", help="an .onnx file, or a folder that nbtools saved")
    command.add_argument("after", help="another one")
    command.add_argument("-o", "--output", metavar="FILE.html", help="also write an offline page with Netron panes")
    _overwrite(command, "FILE.html")


def _convert_generation(command: ArgumentParser) -> None:
    generation_flags.declare(command)
    _overwrite(command, "OUTPUT")


def _overwrite(command: ArgumentParser, what: str) -> None:
    about = f"replace {what} even if it holds another model, or has been edited"
    command.add_argument("--overwrite", action="store_true", help=about)


def _budget(command: ArgumentParser) -> None:
    about = "the KL that a lossy model may have, in nats for each position (default: 0.05)"
    command.add_argument("--max-kl", type=_nats, metavar="NATS", help=about)


def _nats(text: str) -> float:
    try:
        if float(text) >= 0:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected a number of 0 or more, such as 0.02, but got {text!r}")


_COMMANDS = {
    "lab": (_lab, "Copy the guided notebooks into a folder, never over your edits, and open them in JupyterLab."),
    "export": (_export, f"Export a model, replay a recipe on it, check it and save it. {_FAILS}"),
    "check": (_check, f"Compare a saved folder with its PyTorch model. {_FAILS}"),
    "diff": (_diff, "Say what changed between two ONNX files or saved folders."),
    "convert-generation": (
        _convert_generation,
        "Write one ONNX file that generates with BeamSearch, GreedySearch or Sampling, and test it. "
        "The flags are those of ONNX Runtime's convert_generation.",
    ),
}
