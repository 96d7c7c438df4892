"""Reword the library's advice for a widget, so that it names a button, field or tab in place of a Python call.

Errors, verdicts and notes are written once, for Python. Everything that a widget shows of them passes through
`reword_advice`. Where no control does the job, the call stays, and the sentence says that it takes Python.
"""

from __future__ import annotations

import re
from dataclasses import replace
from functools import lru_cache

from nbtools.render.page import Block, Collapsible, Page, Text
from nbtools.session.session import Session
from nbtools.surgery.definition import SURGERIES

NEEDS_PYTHON = " (only from Python)"


def _name_tab(tab: str) -> str:
    # The picker, the explorer and a view show the same advice, and have no tabs of their own.
    return f"the workbench's {tab} tab"


def _in_tab(control: str, tab: str) -> str:
    return f"{control} in {_name_tab(tab)}"


CONTROLS = {
    "blame": ("Blame", "Diagnose"),
    "locate": ("Locate", "Diagnose"),
    "repair": ("Repair", "Diagnose"),
    "first_broken_step": ("First broken step", "Diagnose"),
    "evaluate": ("Evaluate", "Quantize"),
    "quantize": ("Search", "Quantize"),
    "optimize": ("Optimize", "Surgeries"),
    "generate": ("Generate", "Try"),
    "run": ("Run", "Try"),
    "predict": ("Run", "Try"),
    "parity": ("Compare", "Try"),
    "save": ("Save", "Save"),
}
"""The button that makes each call, and its tab."""

FIELDS = {"reference": "Reference", "max_new_tokens": "New tokens", "num_beams": "Beams"}
"""The label of the field for each keyword, where the two differ."""

_EXPORT_OPTIONS = ("task", "opset", "layout")
# These go in the one field for the `**settings` of a surgery that makes a single file.
_SETTINGS = (
    *("do_sample", "eos_token_id", "decoder_start_token_id", "language"),
    *("presence_mask", "shared_buffer", "masked_attention"),
)
_MODEL_TAB = _name_tab("Model")
_QUOTED = r"\0\d+\0"

# Sentences that need more than another word for the call. They are tried first, and in this order.
PHRASES = {
    r"Add a patch that computes the same in a traceable way, or switch one off \(see nb\.stepwise\), and go on": (
        "Switch a patch under Patches and click Run all, or write a traceable one in Python that computes the same"
    ),
    r" \(see nb\.stepwise\), and go on": " (that takes Python), and click Run all",
    r" on with patches\.enable\(.*\)": " on under Patches, and click Run all",
    r" off with patches\.disable\(.*\) of nb\.stepwise": " off under Patches and click Run all",
    r"If it was made for another device, .*; or undo the surgery that made it": "If a surgery made it, click Undo",
    r"Use configure\(device=.*\), or undo generation_op": "Click Undo to take back generation_op",
    r"Call blame\(\) on (.*) to see": rf"Click {_in_tab('Blame', 'Diagnose')}, for \1 to see",
    r"Use step\.parity\(\) on a preview, or pass another ONNX model as reference=": (
        f"{_in_tab('Preview a step', 'Surgeries')}, or name another ONNX model in the Reference field"
    ),
    r"Use s\.inspect\(\.\.\.\)\.view\(\), which also takes overlay=": "Click Run in the view",
    r"Apply a step, or use s\.inspect\(reference=other\).*\)": "Apply a step first",
    r"See step\.skipped for why": f"{_in_tab('Its preview', 'Surgeries')} says why",
    r"s\.quantize\(max_kl=\.\.\.\) finds": f"{_in_tab('Search', 'Quantize')} finds",
    r"s\.replace_step\(step, repair\) puts": "The button Replace the step puts",
    r"Open it with nb\.load": f"Open it in {_MODEL_TAB}",
    r", or pass a PyTorch checkpoint to nb\.export": f", or open a PyTorch checkpoint in {_MODEL_TAB}",
    r"A PyTorch checkpoint goes to nb\.export": f"Open a PyTorch checkpoint in {_MODEL_TAB}, without hf://",
    r"For a checkpoint, use nb\.export": f"Open a checkpoint in {_MODEL_TAB}",
    r"To keep them, nb\.load the folder": f"To keep them, open the folder in {_MODEL_TAB}",
    r"Give the hub id and the file, as in nb\.load\(.*\)": "Write hf://owner/name/model.onnx",
    r"with file=, or as ": "as ",
    r", with no file=": "",
    r"For parity, load the model yourself and pass it as reference=": "Parity takes Python too, for such a model",
    r"pass reference=(?=\.)": "fill in Reference",
    r"Pass reference= to": "Fill in Reference to",
    r"([Pp])ass (the [\w ]+?) as reference=": r"\1ut the name of \2 in the Reference field",
    r"Pass calibration=, with some dozens of examples or the path of a folder of them": (
        "Fill in Your data, with the path of some dozens of examples"
    ),
    r"Pass speaker_embeddings=:": "Fill in Speaker:",
    r"or pass node=<name>": "or search for a node",
    r"and edit that, with nb\.load": f"and open that in {_MODEL_TAB}",
    r"language= and task=": "the settings language and task",
    r"(Raise|Lower) max_new_tokens": r"\1 New tokens",
    r"Pass max_new_tokens(?=\.)": "Fill in New tokens",
    r"; pass real ones to (?:parity|inspect)\(\)(?: by keyword)?": "",
    r", all of them in \.\w+": "",
}

# Quoted text is the user's, and a source location is the model's code.
_VERBATIM = re.compile(
    r"""\([^()\s]+:\d+: .*?\)(?=[:.,] |\.?$)|(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?!\w)|“[^”]*”"""
)
_SENTENCE_END = re.compile(r"(?<=[.?])(?=\s+[A-Z])")
_START = r"(?<![\w./\\-])"
_IMPERATIVE = r"(?P<verb>\b(?:[Aa]pply|[Uu]se|[Cc]all|[Tt]ry|with|or) )?"
_CONTROL_CALL = re.compile(
    rf"{_IMPERATIVE}{_START}(?P<owner>s\.|step\.(?:parity\(\)\.)?)?(?P<name>{'|'.join(CONTROLS)})\b"
    r"(?(owner)(?:\([^()]*\))?|\(\))"
)
_SURGERY_CALL = re.compile(
    rf"{_IMPERATIVE}{_START}(?P<owner>S\.)?(?P<name>\w+)(?(owner)|(?=\())(?:\((?P<arguments>[^()]*)\))?"
)
_KEYWORD = re.compile(
    rf"(?P<verb>\b[Pp]ass )?{_START}(?P<name>[a-z_]+)="
    rf"(?P<value>{_QUOTED}|\[[^\]]*\]|\{{.*?\}}|\.\.\.|[\w-]+(?:\.\d+)?)?"
)
_WITHOUT_CONTROL = "|".join(sorted({name for name in dir(Session) if name[0] != "_"} - CONTROLS.keys()))
_PYTHON_ONLY = re.compile(
    rf"{_START}(?:s\.(?:{_WITHOUT_CONTROL})\b|nb\.(?:export|load|stepwise|Patch)\b|@S\.define|draft\.allow_|"
    rf"(?:{_WITHOUT_CONTROL})\()|\b(?:are in|See the other) \.[a-z]"
)


def reword_page(block: Block) -> Block:
    """Reword the paragraphs of a result. Its tables and code hold the user's data, and stay as they are."""
    match block:
        case Text(text):
            return replace(block, text=reword_advice(text))
        case Page(_, blocks) | Collapsible(_, blocks):
            return replace(block, blocks=[reword_page(each) for each in blocks])
    return block


def reword_advice(text: str) -> str:
    """Return `text` with the widgets' controls in place of the Python calls that it advises."""
    return text if "\0" in text else _reword(text, len(SURGERIES))


@lru_cache(maxsize=1024)
def _reword(text: str, _surgery_count: int) -> str:
    """A widget is redrawn several times a second. The count keeps the cache right when a surgery is defined."""
    verbatim: list[str] = []

    def set_aside(found: re.Match[str]) -> str:
        verbatim.append(found[0])
        return f"\0{len(verbatim) - 1}\0"

    sentences = _SENTENCE_END.split(_VERBATIM.sub(set_aside, text))
    return re.sub(_QUOTED, lambda found: verbatim[int(found[0][1:-1])], "".join(map(_reword_sentence, sentences)))


def _reword_sentence(sentence: str) -> str:
    if NEEDS_PYTHON in sentence:
        return sentence
    reworded = sentence
    for phrase, wording in PHRASES.items():
        reworded = re.sub(phrase, wording, reworded)
    if _needs_python(reworded):
        return re.sub(r"(?=\.?\s*$)", NEEDS_PYTHON, sentence, count=1)
    reworded = _SURGERY_CALL.sub(_name_surgery, reworded)
    return _KEYWORD.sub(_name_field, _CONTROL_CALL.sub(_name_button, reworded))


def _needs_python(sentence: str) -> bool:
    """Check for a call that no button makes, or a keyword to pass that no field has."""
    asked_for = (found for found in _KEYWORD.finditer(sentence) if found["verb"] or not found["value"])
    is_switch = "trust_remote_code=" in sentence
    return is_switch or bool(_PYTHON_ONLY.search(sentence)) or not all(_has_field(each["name"]) for each in asked_for)


def _has_field(keyword: str) -> bool:
    is_parameter = any(keyword in each.parameters.signature.parameters for each in SURGERIES.values())
    return is_parameter or keyword in (*FIELDS, *_EXPORT_OPTIONS, *_SETTINGS)


def _name_button(call: re.Match[str]) -> str:
    label, tab = CONTROLS[call["name"]]
    verb = call["verb"] or ""
    clicked = {"Use ": "Click ", "Call ": "Click ", "use ": "click ", "call ": "click "}.get(verb, verb)
    return clicked + (_in_tab(label, tab) if verb or tab == "Diagnose" else label)


def _name_surgery(call: re.Match[str]) -> str:
    """Name a surgery as the list does. With arguments, but neither `S.` nor a verb, it is a step's title, and stays."""
    verb, name, arguments = call["verb"] or "", call["name"], call["arguments"]
    if name not in SURGERIES or not (call["owner"] or arguments == "" or (verb and arguments)):
        return call[0]
    is_first = _SURGERY_CALL.search(call.string, 0, call.start()) is None
    place = f" (in {_name_tab('Surgeries')})" if verb and is_first else ""
    return f"{verb}{name}{f' with {arguments}' if arguments else ''}{place}"


def _name_field(keyword: re.Match[str]) -> str:
    """Name a keyword's field. One with a value and no verb, such as `batch_size=1`, only states a fact."""
    verb, name, value = keyword["verb"], keyword["name"], keyword["value"]
    if not _has_field(name) or (value and not verb):
        return keyword[0]
    label = FIELDS.get(name, name)
    if not verb:
        return f"the export option {label}" if name in _EXPORT_OPTIONS else label
    action = f"set {label} to {value}" if value else f"fill in {label}"
    return action[0].upper() + action[1:] if verb[0] == "P" else action
