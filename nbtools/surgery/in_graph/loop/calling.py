"""How `generate` calls the file."""

from __future__ import annotations

import numpy as np

from nbtools.base.errors import Error
from nbtools.bundle.bundle import MODEL
from nbtools.graph.values import name_of
from nbtools.models.whisper.prompt import DETECT
from nbtools.runtime.engine import Engine
from nbtools.runtime.in_graph_search import SearchCall, SearchOutput, run_file, runs
from nbtools.surgery.in_graph.loop.ports import setting_arrays, source_ports
from nbtools.surgery.in_graph.loop.settings import Settings, settings_of


@runs("generation_loop")
def run(engine: Engine, query: SearchCall) -> SearchOutput:
    taken = set(map(name_of, engine.bundle[MODEL].graph.inputs))
    # The prompt has the start token by now, of which there may have been one for each row.
    given = {**query.settings, "seed": query.seed, "max_new_tokens": query.max_new_tokens}
    settings = settings_of({**given, "decoder_start_token_id": None})
    _check_form(settings, taken)
    feeds = setting_arrays(settings, "num_beams" in taken, "do_sample" in taken)
    feeds["max_new_tokens"] = np.array(settings.max_new_tokens, np.int64)
    own = (query.prompt, query.prompt_mask) if query.source is None else (query.source, query.source_mask)
    feeds.update(zip(source_ports(engine.bundle.inside), (each for each in own if each is not None), strict=True))
    if query.source is not None:
        feeds["decoder_input_ids"] = query.prompt
        if "decoder_attention_mask" in taken:
            feeds["decoder_attention_mask"] = query.prompt_mask
        elif not query.prompt_mask.all():
            raise Error("This decoder takes no mask, so its prompts cannot be padded. Export it without layout=.")
    results = run_file(engine, feeds)
    return SearchOutput(
        results.get("prefixed_sequences", results["sequences"]),
        results.get("sequences_scores"),
        results["scores"] if settings.output_scores else None,
        results.get("beam_indices"),
    )


def detect_language(engine: Engine, features: np.ndarray, start: int) -> np.ndarray:
    """The token of the language that the file detects in each recording."""
    feeds = {"input_features": features, "decoder_input_ids": np.array([[start, DETECT]], np.int64)}
    taken = set(map(name_of, engine.bundle[MODEL].graph.inputs))
    feeds |= {name: np.array(1, np.int64) for name in ("max_new_tokens", "num_return_sequences") if name in taken}
    return run_file(engine, feeds)["prefixed_sequences"][:, 1]


def _check_form(settings: Settings, taken: set[str]) -> None:
    if (settings.num_beams > 1) != ("num_beams" in taken):
        wrong = f"num_beams={settings.num_beams}"
        form = "a beam search" if "num_beams" in taken else "a search without beams"
    elif settings.do_sample and "do_sample" not in taken:
        wrong, form = "do_sample=True", "a search that does not sample"
    else:
        return
    raise Error(f"This file holds {form}, so it cannot honour {wrong}. Apply S.generation_loop({wrong}) for that.")
