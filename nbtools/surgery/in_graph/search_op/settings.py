"""The keywords of `generation_op`: transformers' own, and those that choose how the file is built."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from nbtools.base.errors import Error
from nbtools.data.generation_settings import SEARCH_SETTINGS
from nbtools.surgery.in_graph.settings import OUTSIDE_THE_SEARCH, SurgerySettings, TokenIds

_MAX_OPERATOR_BEAMS = 128

_Int32 = Annotated[int, Field(ge=0, lt=2**31)]
_PositiveInt32 = Annotated[int, Field(ge=1, lt=2**31)]


class OperatorSettings(SurgerySettings):
    """The settings that ONNX Runtime's search operators honour, with transformers' defaults."""

    surgery = "generation_op"
    unsupported_message = "ONNX Runtime's search operators have no {name}. {remedy}, or try generation_loop()."

    max_new_tokens: _Int32 | None = None
    max_length: _Int32 | None = None
    min_new_tokens: _Int32 | None = None
    min_length: _Int32 = 0
    num_beams: Annotated[int, Field(ge=1, le=_MAX_OPERATOR_BEAMS)] = 1
    num_return_sequences: int = 1
    length_penalty: float = 1.0
    early_stopping: bool = False
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: _Int32 = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: _Int32 = 50
    top_p: float = 1.0
    eos_token_id: TokenIds = Field(default_factory=list)
    pad_token_id: _Int32 | None = None
    bos_token_id: _Int32 | None = None
    decoder_start_token_id: _Int32 | None = None
    suppress_tokens: TokenIds = Field(default_factory=list)
    begin_suppress_tokens: TokenIds = Field(default_factory=list)
    bad_words_ids: list[list[_Int32]] = Field(default_factory=list)
    language: str | None = None
    task: str | None = None

    @property
    def banned(self) -> set[int]:
        """The tokens that are never generated. transformers ignores an end token among the bad words."""
        return {*self.suppress_tokens, *({word[0] for word in self.bad_words_ids} - set(self.eos_token_id))}


class Variant(SurgerySettings):
    """The options that choose the file's inputs, outputs and subgraphs. docs/single_file.md explains each."""

    surgery = "generation_op"

    vocab_mask: bool = False
    prefix_vocab_mask: bool = False
    presence_mask: bool = False
    custom_attention_mask: bool | None = None
    seed: bool | _Int32 | None = None
    output_sequences_scores: bool | None = None
    output_token_scores: bool = False

    presence_penalty: float = 0.0
    filter_value: float | None = None
    min_tokens_to_keep: _PositiveInt32 = 1
    custom: bool = False
    vocab_size: _PositiveInt32 | None = None

    init_decoder: bool = False
    encoder_decoder_init: bool = False
    weights: Literal["hoisted", "shared", "separate"] | None = None
    pad_vocab: bool = False
    shared_buffer: bool = False
    masked_attention: bool = False
    device: Literal["cpu", "cuda"] = "cpu"
    external_data: bool = False


def validate_settings(settings: Mapping[str, Any], saved: Mapping[str, Any]) -> OperatorSettings:
    """Validate the effective `settings` for the operators. `saved` is the model's `generation_config`."""
    passed = [name for name in SEARCH_SETTINGS if name not in saved or _differ(settings.get(name), saved[name])]
    result = OperatorSettings.parse(settings, passed)
    if any(len(word) != 1 for word in result.bad_words_ids):
        raise Error("ONNX Runtime's search operators ban single tokens only, so give each of bad_words_ids one id.")
    if result.num_return_sequences > result.num_beams:
        raise Error(
            f"num_return_sequences={result.num_return_sequences} needs as many beams, and there are "
            f"{result.num_beams}. Raise num_beams. For several samples, repeat the prompt."
        )
    if result.do_sample and result.num_beams > 1:
        raise Error("No search operator samples with beams. Pass do_sample=False or num_beams=1.")
    return result


def _differ(value: Any, saved: Any) -> bool:
    """Compare a setting, which may be an array or a tensor, with its value in the saved JSON."""
    return bool((value.tolist() if hasattr(value, "tolist") else value) != saved)


KEYWORDS = {*OperatorSettings.model_fields, *Variant.model_fields, *SEARCH_SETTINGS, *OUTSIDE_THE_SEARCH, "use_cache"}
"""Every keyword that `generation_op` takes."""
