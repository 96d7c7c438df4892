"""`generate` on a single file, whose graph holds the whole search.

transformers still prepares the call, through the model's usual generator and adapter. Where its loop would start,
the file runs once instead.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig
from transformers.generation import GenerateBeamDecoderOnlyOutput

from nbtools.base.errors import Error
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.in_graph_search import REVISION, InGraphSearch
from nbtools.bundle.specs import TextSpec
from nbtools.data.generation_settings import (
    PYTHON_SETTINGS,
    SAMPLING_DEFAULTS,
    SearchBackend,
    is_switched_on,
    whole_number_rule,
)
from nbtools.generation.adapter import GenerationAdapter
from nbtools.generation.generator import Generator
from nbtools.generation.request import Request
from nbtools.generation.settings import collect_passed_settings
from nbtools.runtime.engine import Engine
from nbtools.runtime.in_graph_search import CALLERS, SearchCall
from nbtools.surgery.in_graph.assembly import check_use_cache

SINGLE_FILE = SearchBackend(
    PYTHON_SETTINGS,
    "A single file cannot honour {name}, which acts between the steps of the search. "
    "{remedy}, or undo the step that made the single file.",
    is_switched_on,
)
"""What no single file supports. The settings class of the surgery that built it declares the rest."""

_VALID_SEED = whole_number_rule(0, 2**63 - 1)
_DRAWN_SEED_LIMIT = 2**31 - 1
# These are read from the request, since a model's own `generate` may change them in the config that it passes on.
_READ_FROM_REQUEST = ("suppress_tokens", "begin_suppress_tokens", "output_scores")


def create_in_graph_generator(file: Engine, generator: Generator) -> Generator:
    """Create a copy of `generator`, for one call, whose adapters leave the search to `file`."""
    in_graph: Generator = _copy_with_mixin(generator, _InGraphGenerator, file=file)
    return in_graph


def _copy_with_mixin(original: Any, mixin: type, **attributes: Any) -> Any:
    """Make a shallow copy of `original` in which the methods of `mixin` come first, whatever the model's own class."""
    base: type = type(original)
    mixed: Any = object.__new__(_derive_class(mixin, base))
    vars(mixed).update(vars(original), **attributes)
    return mixed


@cache
def _derive_class(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {"__module__": base.__module__})


class _InGraphGenerator(Generator):
    """The mixin that makes a generator validate its requests for a single file."""

    file: Engine
    direct_settings: dict[str, Any]
    """The settings of the latest request that do not reach the search through transformers."""

    @property
    def search(self) -> InGraphSearch:
        assert self.file.bundle.search is not None
        return self.file.bundle.search

    def request(self, bundle: Bundle, inputs: Any, keywords: Mapping[str, Any]) -> Request:
        given = {**_select_file_defaults(self.search, keywords, self.configs.generation), **keywords}
        SINGLE_FILE.refuse_unsupported(given)
        direct = {name: given.pop(name, None) for name in ("seed", *CALLERS[self.search.step.surgery].keywords)}
        if direct["seed"] is not None and not _VALID_SEED.accepts(direct["seed"]):
            raise Error(f"seed must be a whole number from 0 to 2**63 - 1, not {direct['seed']!r}.")
        request = super().request(bundle.inside, inputs, self.prepare_in_graph_keywords(given))
        self.validate_in_graph_request(request)
        check_use_cache(bundle.inside, {"use_cache": request.settings.get("use_cache")})
        SINGLE_FILE.refuse_unsupported(request.settings, collect_passed_settings(given))
        self.direct_settings = {**direct, **{name: request.settings.get(name) for name in _READ_FROM_REQUEST}}
        return request

    def adapter(self, engine: Engine) -> GenerationAdapter:
        adapter = _copy_with_mixin(super().adapter(engine), _InGraphAdapter, generator=self, single_file=self.file)
        # The request has switched these off, but a model's own `generate` may read None as "take the config's".
        config = adapter.generation_config = copy.deepcopy(adapter.generation_config)
        vars(config).update(dict.fromkeys(vars(config).keys() & set(PYTHON_SETTINGS)))
        return adapter


def _select_file_defaults(
    search: InGraphSearch, keywords: Mapping[str, Any], saved: GenerationConfig
) -> dict[str, Any]:
    """Select the settings that the file was built with, except those that the call overrides or makes moot."""
    passed = collect_passed_settings(keywords)
    dropped = set(passed)
    if "max_length" in passed:
        dropped.add("max_new_tokens")
    if passed.get("do_sample") is False:
        dropped.update(SAMPLING_DEFAULTS)
        if ({**vars(saved), **search.settings, **passed}.get("num_beams") or 1) == 1:
            dropped.add("num_return_sequences")
    return {name: value for name, value in search.settings.items() if name not in dropped}


def _check_revision(search: InGraphSearch, spec: TextSpec, call: SearchCall) -> None:
    """Refuse a call that a file from an earlier version gets wrong. A saved file keeps the search it was built with."""
    if search.revision >= REVISION:
        return
    width = call.prompt.shape[1]
    threshold = spec.rebuilds_cache_after
    if threshold and width <= threshold < width + call.max_new_tokens - 1:
        fault = f"once a text passes {threshold:,} tokens"
    elif search.step.surgery == "generation_op" and not call.prompt_mask[:, -1].all():
        fault = "for a prompt that is padded on the right"
    else:
        return
    raise Error(
        f"This file was built by an earlier version, and gives wrong tokens {fault}. "
        f"Apply {search.step.surgery} again, and save."
    )


class _InGraphAdapter:
    """The mixin that makes an adapter run the single file in place of its encoder, its KV cache and its search."""

    generator: _InGraphGenerator

    def prepare_encoder(self, encoder_input: torch.Tensor, model_kwargs: dict[str, Any]) -> dict[str, Any]:
        """Keep the encoder's input for the file, which holds the encoder too."""
        if self.generator.spec.encoder_input is None:
            return model_kwargs
        self._encoder_input = encoder_input.numpy()
        return {**model_kwargs, "encoder_outputs": {}}

    def create_cache(self, config: GenerationConfig) -> None:
        """Create none, since the file keeps its own KV cache."""

    def run_search(self, input_ids: torch.Tensor, call: dict[str, Any]) -> Any:
        generator, config = self.generator, call["generation_config"]
        search_call = self._build_search_call(input_ids, config, call)
        _check_revision(generator.search, generator.spec, search_call)
        output = CALLERS[generator.search.step.surgery].run(generator.file, search_call)
        fields = {name: torch.from_numpy(np.array(each)) for name, each in vars(output).items() if each is not None}
        if not config.return_dict_in_generate:
            return fields["sequences"]
        return GenerateBeamDecoderOnlyOutput(
            **{name: tuple(each) if name == "scores" else each for name, each in fields.items()}
        )

    def _build_search_call(
        self, input_ids: torch.Tensor, config: GenerationConfig, model_kwargs: Mapping[str, Any]
    ) -> SearchCall:
        # transformers has repeated each row for its beams, which the file does by itself.
        original_rows = slice(None, None, max(config.num_beams, config.num_return_sequences))
        masks = {
            name: mask[original_rows].long().numpy()
            for name in ("attention_mask", "decoder_attention_mask")
            if (mask := model_kwargs.get(name)) is not None
        }
        encoder = self.generator.spec.encoder_input
        encoder_input = self._encoder_input if encoder else None
        encoder_mask = masks.get("attention_mask") if encoder and encoder.is_masked else None
        prompt = input_ids[original_rows].numpy()
        prompt_mask = masks.get("decoder_attention_mask" if encoder else "attention_mask", np.ones_like(prompt))
        settings = {
            name: value
            for name, value in {**vars(config), **self.generator.direct_settings}.items()
            if value is not None and not name.startswith("_")
        }
        # Drawn from torch's RNG, so that `torch.manual_seed` repeats a text here as it does without the file.
        seed = settings.pop("seed", None if config.do_sample else 0)
        seed = torch.randint(1, _DRAWN_SEED_LIMIT, ()).item() if seed is None else seed
        max_new_tokens = config.max_length - prompt.shape[1]
        return SearchCall(encoder_input, encoder_mask, prompt, prompt_mask, max_new_tokens, int(seed), settings)
