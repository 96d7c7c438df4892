"""The argument parser: the commands and their flags. It imports no command, so that `--help` is quick."""

from __future__ import annotations

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from importlib import metadata
from itertools import takewhile
from typing import Any

from nbtools.cli.convert_generation import flags as generation_flags

_EXIT_CODE_NOTE = "The exit code is 1 if parity fails."
_ONNX_SOURCES = "an .onnx file, a folder that nbtools saved, a hub id, or hf://owner/name/file"
_BYTES_PER_UNIT = {"": 1, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


def build_parser() -> ArgumentParser:
    top = ArgumentParser(prog="nbtools", description="Take a transformers model to verified, fast ONNX.")
    top.add_argument("--version", action="version", version=f"nbtools {_read_version()}")
    commands = top.add_subparsers(title="commands", dest="command", required=True, parser_class=_CommandParser)
    for name, (add_flags, help_text) in _COMMANDS.items():
        add_flags(commands.add_parser(name, help=help_text, description=help_text))
    return top


class _CommandParser(ArgumentParser):
    """The parser of one command. For `lab`, it passes the flags on to JupyterLab."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Namespace, list[str]]:  # type: ignore[override]
        """Split off Jupyter's flags unparsed, since the 9000 of `--port 9000` would be taken for the folder."""
        if self.get_default("jupyter_flags") is None or {"-h", "--help"} & set(args):
            return super().parse_known_args(args, namespace)
        own = list(takewhile(lambda word: not word.startswith("-"), args))
        return super().parse_known_args(own, Namespace(jupyter_flags=args[len(own) :]))


def _read_version() -> str:
    try:
        return metadata.version("onnx-nbtools")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _add_lab_flags(command: ArgumentParser) -> None:
    help_text = "where your copies of the notebooks are kept (default: %(default)s)"
    command.add_argument("folder", metavar="DIR", nargs="?", default="nbtools-notebooks", help=help_text)
    command.set_defaults(jupyter_flags=[])
    command.epilog = "Flags after DIR go to JupyterLab, such as --no-browser or --port 9000."


def _add_view_flags(command: ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help=_ONNX_SOURCES)
    _add_server_flags(command)


def _add_workbench_flags(command: ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", nargs="?", help=f"the model to start on: {_ONNX_SOURCES}")
    _add_server_flags(command)


def _add_export_flags(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a hub id, or a checkpoint's folder")
    command.add_argument("-o", "--output", metavar="DIR", required=True, help="the folder to save to")
    command.add_argument("--recipe", metavar="FILE", help="a recipe.json, or a saved folder that holds one")
    _add_calibration_flag(command, "the data for the recipe's calibrated steps")
    _add_target_flag(command)
    command.add_argument("--task", help="the task, where the checkpoint does not tell it")
    command.add_argument("--revision", help="a branch, tag or commit of the hub id")
    _add_overwrite_flag(command, "DIR")
    _add_max_kl_flag(command)


def _add_quantize_flags(command: ArgumentParser) -> None:
    help_text = "a folder that nbtools saved, an .onnx file, or a hub id or checkpoint to export"
    command.add_argument("model", metavar="MODEL", help=help_text)
    command.add_argument("-o", "--output", metavar="DIR", required=True, help="the folder to save to")
    _add_max_kl_flag(command)
    help_text = "the size that the weights may have, such as 105MB or 105e6"
    command.add_argument("--max-bytes", type=_parse_size, metavar="SIZE", help=help_text)
    _add_calibration_flag(command, "examples of what the model will get")
    _add_target_flag(command)
    _add_overwrite_flag(command, "DIR")


def _add_check_flags(command: ArgumentParser) -> None:
    command.add_argument("folder", metavar="DIR", help="a folder that nbtools saved")
    help_text = "a hub id or a checkpoint's folder; by default the hub id and revision that DIR records"
    command.add_argument("--reference", metavar="MODEL", help=help_text)
    _add_max_kl_flag(command)


def _add_evaluate_flags(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a folder that nbtools saved")
    help_text = "a text file, a CSV file with a label column, or a folder of images or audio"
    command.add_argument("data", metavar="DATA", help=help_text)
    help_text = "a hub id, a checkpoint's folder or another saved folder; by default the hub id that MODEL records"
    command.add_argument("--reference", metavar="MODEL", help=help_text)
    command.add_argument("--input-column", metavar="NAME", help="the column of texts or paths, if its name is unusual")
    labels = command.add_mutually_exclusive_group()
    labels.add_argument("--label-column", metavar="NAME", help="the column of labels, if its name is unusual")
    labels.add_argument("--no-labels", action="store_true", help="ignore the labels in DATA")
    help_text = "how many examples run together, as when you serve them (default: %(default)s)"
    command.add_argument("--batch-size", type=int, default=1, metavar="N", help=help_text)
    command.add_argument("-o", "--output", metavar="FILE.html", help="also write a report, which holds none of DATA")
    _add_overwrite_flag(command, "FILE.html")


def _add_diff_flags(command: ArgumentParser) -> None:
    command.add_argument("before", help=_ONNX_SOURCES)
    command.add_argument("after", help="another one")
    command.add_argument("-o", "--output", metavar="FILE.html", help="also write an offline page with Netron panes")
    _add_overwrite_flag(command, "FILE.html")


def _add_convert_generation_flags(command: ArgumentParser) -> None:
    generation_flags.add_arguments(command)
    _add_overwrite_flag(command, "OUTPUT")


def _add_server_flags(command: ArgumentParser) -> None:
    help_text = "the port on 127.0.0.1 (default: any that is free)"
    command.add_argument("--port", type=_parse_port, default=0, metavar="N", help=help_text)
    command.add_argument("--no-browser", action="store_true", help="only print the address")


def _add_calibration_flag(command: ArgumentParser, what: str) -> None:
    help_text = f"{what}: a text file, a CSV file, or a folder of images or audio"
    command.add_argument("--calibration", metavar="PATH", help=help_text)


def _add_target_flag(command: ArgumentParser) -> None:
    help_text = "the program to save for: onnxruntime (the default), genai, transformers.js or optimum"
    command.add_argument("--target", metavar="NAME", default="onnxruntime", help=help_text)


def _add_overwrite_flag(command: ArgumentParser, what: str) -> None:
    help_text = f"replace {what} even if it holds another model, or has been edited"
    command.add_argument("--overwrite", action="store_true", help=help_text)


def _add_max_kl_flag(command: ArgumentParser) -> None:
    help_text = "the KL divergence that a lossy model may have, in nats per position (default: 0.05)"
    command.add_argument("--max-kl", type=_parse_max_kl, metavar="NATS", help=help_text)


def _parse_max_kl(text: str) -> float:
    try:
        if float(text) >= 0:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected a number of 0 or more, such as 0.02, but got {text!r}")


def _parse_port(text: str) -> int:
    if re.fullmatch(r"[0-9]{1,5}", text) and int(text) < 2**16:
        return int(text)
    raise ArgumentTypeError(f"expected a port from 0 to 65535, but got {text!r}")


def _parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d*\.?\d+(?:e\+?\d{1,2})?) ?([kmg]i?b|b|)", text.strip().lower())
    if found and 1 <= (size := float(found[1]) * _BYTES_PER_UNIT[found[2]]) < math.inf:
        return round(size)
    raise ArgumentTypeError(f"expected a size such as 105MB, 1.5GB or 105e6, but got {text!r}")


_COMMANDS = {
    "lab": (
        _add_lab_flags,
        "Copy the guided notebooks into a folder, never over your edits, and open them in JupyterLab.",
    ),
    "workbench": (_add_workbench_flags, "Open the workbench in the browser, with no notebook."),
    "view": (_add_view_flags, "Search and run an ONNX file or a saved folder in the browser, with no notebook."),
    "export": (_add_export_flags, f"Export a model, replay a recipe on it, check it and save it. {_EXIT_CODE_NOTE}"),
    "quantize": (
        _add_quantize_flags,
        "Quantize a model to a budget of error or of size, and save it. The exit code is 1 if it cannot be met.",
    ),
    "check": (_add_check_flags, f"Compare a saved folder with its PyTorch model. {_EXIT_CODE_NOTE}"),
    "evaluate": (
        _add_evaluate_flags,
        "Compare a saved folder with its reference on your own data, in the task's metric.",
    ),
    "diff": (_add_diff_flags, "Say what changed between two ONNX files or saved folders."),
    "convert-generation": (
        _add_convert_generation_flags,
        "Write one ONNX file that generates with BeamSearch, GreedySearch or Sampling, and test it. "
        "The flags are those of ONNX Runtime's convert_generation.",
    ),
}
