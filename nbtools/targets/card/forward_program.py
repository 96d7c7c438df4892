"""Write the card's program for a model that does not generate text. It needs only ONNX Runtime and NumPy."""

from __future__ import annotations

import json

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.specs import ForwardSpec, InputSpec
from nbtools.bundle.storage.folder_plan import choose_file_name
from nbtools.graph.renames import original_names
from nbtools.graph.values import name_of, required_inputs
from nbtools.targets.target import EXAMPLE_TEXT, has_plain_tokenizer

IMPORTS = ("import numpy as np", "import onnxruntime as ort")
TOKENIZER = ("from tokenizers import Tokenizer", "", 'tokenizer = Tokenizer.from_file("tokenizer.json")')

_FROM_ENCODING = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def quote(name: object) -> str:
    """Write a name as a Python string literal, whatever it holds."""
    text = str(name)
    return json.dumps(text) if text.isascii() else repr(text)


def write_forward_program(bundle: Bundle) -> str | None:
    """Run the graphs in order, each feeding the next by name. Return `None` if a step has added an unknown input."""
    spec = bundle.forward_spec
    inputs, computed, dtypes = {}, set(), dict[str, str]()
    for model in bundle.values():
        originals = original_names(model)
        for name in {name_of(value): None for value in required_inputs(model.graph) if value.name not in computed}:
            inputs[name] = originals.get(name, name)
        dtypes |= {name_of(value): str(value.dtype.numpy()) for value in model.graph.inputs if value.dtype}
        computed |= set(map(name_of, model.graph.outputs))
    if not set(inputs.values()) <= spec.inputs.keys():
        return None
    is_text = has_plain_tokenizer(bundle) and not spec.fixed and set(inputs.values()) <= _FROM_ENCODING.keys()
    if is_text:
        head = [*TOKENIZER, f'encoding = tokenizer.encode("{EXAMPLE_TEXT}")']
        values = {
            name: f"np.array([encoding.{_FROM_ENCODING[key]}], {_write_dtype(dtypes[name])})"
            for name, key in inputs.items()
        }
    else:
        head = ["", "# Dummy inputs: replace them with the output of the model's processor"]
        values = {name: _write_dummy_input(spec.inputs[key], dtypes[name], spec) for name, key in inputs.items()}
    lines = [
        *IMPORTS,
        *head,
        "values = {",
        *(f"    {quote(name)}: {value}," for name, value in values.items()),
        "}",
        f"for file in {_list_files(bundle)}:",
        "    session = ort.InferenceSession(file)",
        "    outputs = session.run(None, {each.name: values[each.name] for each in session.get_inputs()})",
        "    for each, array in zip(session.get_outputs(), outputs):",
        "        values[each.name] = array",
        "        print(each.name, array.shape, array.ravel()[:4])",
    ]
    return "\n".join(lines)


def write_listing_program(bundle: Bundle) -> str:
    """Load the graphs and show what they take, for a model whose inputs cannot be made up in a few lines."""
    lines = [
        "import onnxruntime as ort",
        "",
        f"for file in {_list_files(bundle)}:",
        "    session = ort.InferenceSession(file)",
        "    # session.run(None, {name: array, ...}) takes these inputs",
        "    for each in session.get_inputs():",
        "        print(file, each.name, each.type, each.shape)",
    ]
    return "\n".join(lines)


def _list_files(bundle: Bundle) -> str:
    return f"[{', '.join(quote(choose_file_name(part, bundle)) for part in bundle)}]"


def _write_dtype(name: str) -> str:
    return name if name == "bool" else f"np.{name}"


def _write_dummy_input(each: InputSpec, dtype: str, spec: ForwardSpec) -> str:
    shape = tuple(dim if isinstance(dim, int) else spec.typical_sizes.get(dim, 1) for dim in each.shape)
    fill = 1 if each.kind == "mask" else max(0, int(each.span[0]))
    return f"np.full({shape}, {fill}, {quote(dtype)})"
