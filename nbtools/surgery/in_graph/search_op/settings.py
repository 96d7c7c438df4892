"""The keywords of `generation_op`: transformers' own, and those that choose the form of the file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from nbtools.base.errors import Error
from nbtools.runtime.in_graph_search import SEARCH_SETTINGS, active
from nbtools.surgery.in_graph.settings import OUTSIDE_THE_SEARCH, Ids, Keywords, Positive, Share, switching_off

MOST_BEAMS = 128

Count = Annotated[int, Field(ge=0, lt=2**31)]
Length = Annotated[int, Field(ge=1, lt=2**31)]


class _Keywords(Keywords):
    surgery = "generation_op"


class Settings(_Keywords):
    """Those of transformers' settings that the operators can honour, with its defaults."""

    max_new_tokens: Length | None = None
    max_length: Length | None = None
    min_new_tokens: Count | None = None
    min_length: Count = 0
    num_beams: Annotated[int, Field(ge=1, le=MOST_BEAMS)] = 1
    num_return_sequences: Length = 1
    length_penalty: float = 1.0
    early_stopping: bool = False
    repetition_penalty: Positive = 1.0
    no_repeat_ngram_size: Count = 0
    do_sample: bool = False
    temperature: Positive = 1.0
    top_k: Count = 50
    top_p: Share = 1.0
    eos_token_id: Ids = Field(default_factory=list)
    pad_token_id: Count | None = None
    bos_token_id: Count | None = None
    decoder_start_token_id: Count | None = None
    suppress_tokens: Ids = Field(default_factory=list)
    begin_suppress_tokens: Ids = Field(default_factory=list)
    bad_words_ids: list[list[Count]] = Field(default_factory=list)
    language: str | None = None
    task: str | None = None

    @property
    def banned(self) -> set[int]:
        """The tokens that are never generated. transformers lets an end token pass as a bad word."""
        return {*self.suppress_tokens, *({word[0] for word in self.bad_words_ids} - set(self.eos_token_id))}


class Variant(_Keywords):
    """The form of the file. docs/single_file.md says what each field does."""

    vocab_mask: bool = False
    prefix_vocab_mask: bool = False
    presence_mask: bool = False
    custom_attention_mask: bool | None = None
    seed: bool | Count | None = None
    output_sequences_scores: bool | None = None
    output_token_scores: bool = False

    presence_penalty: float = 0.0
    filter_value: float | None = None
    min_tokens_to_keep: Length = 1
    custom: bool = False
    vocab_size: Length | None = None

    init_decoder: bool = False
    encoder_decoder_init: bool = False
    weights: Literal["hoisted", "shared", "separate"] | None = None
    pad_vocab: bool = False
    shared_buffer: bool = False
    masked_attention: bool = False
    device: Literal["cpu", "cuda"] = "cpu"
    external_data: bool = False


def validate_settings(settings: Mapping[str, Any], saved: Mapping[str, Any]) -> Settings:
    """`settings` are all that are in force, and `saved` is the model's `generation_config`."""
    result = Settings.in_force(settings)
    if names := [name for name in active(settings) if name not in Settings.model_fields]:
        name = names[0]
        remedy = switching_off(name, saved.get(name) == settings[name])
        raise Error(f"ONNX Runtime's search operators have no {name}. {remedy}, or try generation_loop().")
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


KEYWORDS = {*Settings.model_fields, *Variant.model_fields, *SEARCH_SETTINGS, *OUTSIDE_THE_SEARCH, "use_cache"}
