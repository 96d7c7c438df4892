"""`generate` on a graph that holds the whole search. transformers prepares the call, and the graph does the rest."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np
import torch
from transformers.generation import GenerateBeamDecoderOnlyOutput

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.in_graph_search import REVISION, InGraphSearch
from nbtools.bundle.specs import TextSpec
from nbtools.generation.generator import Generator
from nbtools.generation.request import Request
from nbtools.models.whisper.alignment import FRAMES_PER_POSITION
from nbtools.runtime.engine import Engine
from nbtools.runtime.in_graph_search import FORMS, NEEDS_THE_HOST, SearchCall
from nbtools.surgery.in_graph.assembly import check_use_cache
from nbtools.surgery.in_graph.loop import calling
from nbtools.surgery.in_graph.search_op import running

_SEEDS = 2**31 - 1
_ONLY_FOR_SAMPLING = ("temperature", "top_k", "top_p")
# Whisper takes the first two out of the config that it passes on, and beam search is always asked for the third.
_AS_REQUESTED = ("suppress_tokens", "begin_suppress_tokens", "output_scores")
_LANGUAGE_DETECTORS = {"generation_loop": calling.detect_language, "generation_op": running.detect_language}


def create_in_graph_generator(file: Engine, generator: Generator) -> Generator:
    """A generator for one call, whose hosts leave their search to `file`."""
    searching: Any = _recast(generator, _InGraphGenerator)
    searching.file = file
    return searching


def _recast(original: Any, mixin: type) -> Any:
    """A shallow copy of `original`, in which the methods of `mixin` come first."""
    base: type = type(original)
    recast: Any = object.__new__(_mixed(mixin, base))
    vars(recast).update(vars(original))
    return recast


@cache
def _mixed(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {"__module__": base.__module__})


class _InGraphGenerator(Generator):
    file: Engine
    own: dict[str, Any]
    """The settings of the latest request that do not reach the search through transformers."""

    @property
    def search(self) -> InGraphSearch:
        assert self.file.bundle.search is not None
        return self.file.bundle.search

    def request(self, bundle: Bundle, inputs: Any, keywords: Mapping[str, Any]) -> Request:
        given = {**_defaults(self.search, keywords, self.configs.generation), **keywords}
        _refuse_host_settings(given, given)
        own = {name: given.pop(name, None) for name in ("seed", *FORMS[self.search.step.surgery].keywords)}
        seed = own["seed"]
        if seed is not None and (
            isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63
        ):
            raise Error(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}.")
        if "return_timestamps" in given:
            # With None, Whisper would fall back on its generation config.
            given["return_timestamps"] = False
        request = super().request(bundle.inside, inputs, given)
        self._check_audio_length(request)
        check_use_cache(bundle.inside, {"use_cache": request.settings.get("use_cache")})
        _refuse_host_settings(request.settings, given)
        self.own = {**own, **{name: request.settings.get(name) for name in _AS_REQUESTED}}
        return request

    def _check_audio_length(self, request: Request) -> None:
        if (features := request.inputs.get("input_features")) is None:
            return
        window = self.configs.model.max_source_positions * FRAMES_PER_POSITION
        if features.shape[2] > window:
            raise Error(
                f"A single file reads one window of {window:,} frames, and this input has {features.shape[2]:,}. Audio "
                "over 30 seconds needs return_timestamps, which acts between the steps of the search. Cut it into "
                "pieces, or undo the step that made the single file."
            )

    def adapter(self, engine: Engine) -> Any:
        """`engine` has the graphs inside the file, which the host never runs."""
        adapter = _recast(super().adapter(engine), _InGraphAdapter)
        adapter.searcher = self
        # The request has refused these unless they are switched off, and Whisper reads None as "take the config's".
        adapter.generation_config = config = copy.deepcopy(adapter.generation_config)
        vars(config).update(dict.fromkeys(vars(config).keys() & set(NEEDS_THE_HOST)))
        return adapter


def _defaults(search: InGraphSearch, keywords: Mapping[str, Any], saved: Any) -> dict[str, Any]:
    """The file's own settings, less those that the call sets aside. `saved` is the model's generation config."""
    passed = vars(keywords["generation_config"]) if hasattr(keywords.get("generation_config"), "to_dict") else {}
    chosen = {**{name: value for name, value in passed.items() if value is not None}, **keywords}
    dropped = set(chosen)
    if "max_length" in chosen:
        dropped.add("max_new_tokens")
    if chosen.get("do_sample") is False:
        dropped.update(_ONLY_FOR_SAMPLING)
        if ({**vars(saved), **search.settings, **chosen}.get("num_beams") or 1) == 1:
            dropped.add("num_return_sequences")
    return {name: value for name, value in search.settings.items() if name not in dropped}


def _refuse_host_settings(settings: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name in NEEDS_THE_HOST:
        value = settings.get(name)
        if value is None or value is False or (isinstance(value, list) and not value):
            continue
        remedy = "Leave it out" if name in given else f"Pass {name}=None"
        raise Error(
            f"A single file cannot honour {name}, which acts between the steps of the search. "
            f"{remedy}, or undo the step that made the single file."
        )


def _check_revision(search: InGraphSearch, spec: TextSpec, query: SearchCall) -> None:
    """A saved file keeps the search that it was built with."""
    if search.revision >= REVISION:
        return
    width, threshold = query.prompt.shape[1], spec.rebuilds_cache_after
    if threshold and width <= threshold < width + query.max_new_tokens - 1:
        fault = f"once a text passes {threshold:,} tokens"
    elif search.step.surgery == "generation_op" and not query.prompt_mask[:, -1].all():
        fault = "for a prompt that is padded on the right"
    else:
        return
    raise Error(
        f"This file was built by an earlier version, and gives wrong tokens {fault}. "
        f"Apply {search.step.surgery} again, and save."
    )


class _InGraphAdapter:
    searcher: _InGraphGenerator

    def _maybe_prepare_encoder_kwargs_for_generation(
        self, source: Any, model_kwargs: dict[str, Any], *_: Any, **__: Any
    ) -> dict[str, Any]:
        """The encoder is in the file, so the source only has to get there."""
        if self.searcher.spec.encoder_input is None:
            return model_kwargs
        self._source = source.numpy()
        return {**model_kwargs, "encoder_outputs": {}}

    def detect_language(self, input_features: Any, generation_config: Any, **_: Any) -> Any:
        """Whisper's hook. The file does the detecting, so that a call checks what the saved file will do."""
        detect = _LANGUAGE_DETECTORS[self.searcher.search.step.surgery]
        return detect(self.searcher.file, input_features.numpy(), generation_config.decoder_start_token_id)

    def _prepare_cache_for_generation(self, *_: Any, **__: Any) -> None:
        """The file keeps its own."""

    def _sample(self, input_ids: Any, generation_config: Any, **model_kwargs: Any) -> Any:
        searcher = self.searcher
        query = self._query(input_ids, generation_config, model_kwargs)
        _check_revision(searcher.search, searcher.spec, query)
        found = FORMS[searcher.search.step.surgery].run(searcher.file, query)
        fields = {name: torch.from_numpy(np.array(each)) for name, each in vars(found).items() if each is not None}
        if not generation_config.return_dict_in_generate:
            return fields["sequences"]
        return GenerateBeamDecoderOnlyOutput(
            **{name: tuple(each) if name == "scores" else each for name, each in fields.items()}
        )

    _beam_search = _sample

    def _query(self, input_ids: Any, config: Any, model_kwargs: Mapping[str, Any]) -> SearchCall:
        # transformers has repeated each row for its beams by now, which the file does by itself.
        each = slice(None, None, max(config.num_beams, config.num_return_sequences))
        masks = {
            name: mask[each].long().numpy()
            for name in ("attention_mask", "decoder_attention_mask")
            if (mask := model_kwargs.get(name)) is not None
        }
        spec, prompt = self.searcher.spec.encoder_input, input_ids[each].numpy()
        source = self._source if spec else None
        source_mask = masks.get("attention_mask") if spec and spec.is_masked else None
        mask = masks.get("decoder_attention_mask" if spec else "attention_mask", np.ones_like(prompt))
        settings = {
            name: value
            for name, value in {**vars(config), **self.searcher.own}.items()
            if value is not None and not name.startswith("_")
        }
        # Drawn from torch's generator, so that `torch.manual_seed` repeats a text here as it does without the file.
        seed = settings.pop("seed", None if config.do_sample else 0)
        seed = torch.randint(1, _SEEDS, ()).item() if seed is None else seed
        return SearchCall(source, source_mask, prompt, mask, config.max_length - prompt.shape[1], int(seed), settings)
