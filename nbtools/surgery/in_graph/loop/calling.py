"""How a `generation_loop` file is run: by `generate`, and by the code that the step prints for the user."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from nbtools.base.errors import Error
from nbtools.bundle.bundle import MODEL
from nbtools.graph.values import name_of
from nbtools.runtime.engine import Engine
from nbtools.runtime.in_graph_search import SearchCall, SearchOutput, register_caller, run_file
from nbtools.surgery.builder import INT64
from nbtools.surgery.in_graph.assembly import choose_default_length
from nbtools.surgery.in_graph.hooks import PLACEHOLDER, SingleFileHooks
from nbtools.surgery.in_graph.loop.inputs import encode_settings, list_model_inputs
from nbtools.surgery.in_graph.loop.settings import LoopSettings, read_loop_settings

_EXAMPLE_IDS = [11, 12, 13]


@register_caller("generation_loop")
def run_loop(engine: Engine, call: SearchCall) -> SearchOutput:
    """Run one call of `generate` on the file in `engine`."""
    input_names = set(map(name_of, engine.bundle[MODEL].graph.inputs))
    given = {**call.settings, "seed": call.seed, "max_new_tokens": call.max_new_tokens}
    # The prompt already holds the start token, and the setting may be a list with one for each row.
    settings = read_loop_settings({**given, "decoder_start_token_id": None})
    _check_search_kind(settings, input_names)
    feeds = encode_settings(settings, "num_beams" in input_names, "do_sample" in input_names)
    feeds["max_new_tokens"] = np.array(settings.max_new_tokens, np.int64)
    arrays = (call.prompt, call.prompt_mask) if call.source is None else (call.source, call.source_mask)
    present = [array for array in arrays if array is not None]
    feeds.update(zip(list_model_inputs(engine.bundle.inside), present, strict=True))
    if call.source is not None:
        feeds["decoder_input_ids"] = call.prompt
        if "decoder_attention_mask" in input_names:
            feeds["decoder_attention_mask"] = call.prompt_mask
        elif not call.prompt_mask.all():
            raise Error("This decoder takes no mask, so its prompts cannot be padded. Export it without layout=.")
    outputs = run_file(engine, feeds)
    return SearchOutput(
        outputs.get("prefixed_sequences", outputs["sequences"]),
        outputs.get("sequences_scores"),
        outputs["scores"] if settings.output_scores else None,
        outputs.get("beam_indices"),
    )


def detect_language(engine: Engine, features: np.ndarray, start: int) -> np.ndarray:
    """Return the token that the file predicts for a placeholder after `start`, for each row of `features`."""
    feeds = {"input_features": features, "decoder_input_ids": np.array([[start, PLACEHOLDER]], np.int64)}
    input_names = set(map(name_of, engine.bundle[MODEL].graph.inputs))
    feeds |= {name: np.array(1, np.int64) for name in ("max_new_tokens", "num_return_sequences") if name in input_names}
    return run_file(engine, feeds)["prefixed_sequences"][:, 1]


def _check_search_kind(settings: LoopSettings, input_names: set[str]) -> None:
    """Refuse settings that ask for another kind of search than the file holds."""
    if (settings.num_beams > 1) != ("num_beams" in input_names):
        setting = f"num_beams={settings.num_beams}"
        kind = "a beam search" if "num_beams" in input_names else "a search without beams"
    elif settings.do_sample and "do_sample" not in input_names:
        setting = "do_sample=True"
        kind = "a search that does not sample"
    else:
        return
    raise Error(f"This file holds {kind}, so it cannot honour {setting}. Apply S.generation_loop({setting}) for that.")


def write_snippet(hooks: SingleFileHooks, settings: Mapping[str, Any], decoder_prompt: list[int] | None) -> str:
    """Write Python code that runs the saved file with `settings`, using only ONNX Runtime and NumPy."""
    (name, (dtype, dims)), *masks = list_model_inputs(hooks.bundle).items()
    if dtype == INT64:
        variable = "input_ids"
        example = f"np.array([{_EXAMPLE_IDS}], np.int64)  # from the tokenizer"
        example += "" if decoder_prompt else ", padded on the left"
    else:
        variable = "source"
        shape = (1, *(dim if isinstance(dim, int) else len(_EXAMPLE_IDS) for dim in dims[1:]))
        example = f"np.zeros({shape}, np.float32)  # {hooks.features_comment}"
    feeds = {
        name: variable,
        **{mask: mask for mask, _ in masks},
        "max_new_tokens": f"np.array({_write_max_new_tokens(hooks, settings, decoder_prompt)}, np.int64)",
        **({"seed": f"np.array({settings.get('seed') or 0}, np.int64)"} if settings["do_sample"] else {}),
    }
    lines = [
        "import numpy as np",
        "import onnxruntime as ort",
        "",
        'session = ort.InferenceSession("model.onnx")',
        f"{variable} = {example}",
        *(f"{mask} = np.ones({variable}.shape[:2], np.int64)  # likewise, with 0 for padding" for mask, _ in masks),
        "inputs = {",
        *(f"    {json.dumps(each)}: {value}," for each, value in feeds.items()),
        "}",
        '(sequences,) = session.run(["sequences"], inputs)',
    ]
    return "\n".join(lines)


def _write_max_new_tokens(hooks: SingleFileHooks, settings: Mapping[str, Any], decoder_prompt: list[int] | None) -> str:
    """Write the length that `generate` would choose, as an expression that holds for any prompt."""
    prompt_length = len(decoder_prompt or _EXAMPLE_IDS)
    limit = choose_default_length(settings, hooks.bundle.text_spec, prompt_length, hooks.max_length_includes_prompt)
    if limit.includes_prompt and not decoder_prompt:
        return f"{limit.tokens} - input_ids.shape[1]"
    return str(limit.total(prompt_length) - prompt_length)
