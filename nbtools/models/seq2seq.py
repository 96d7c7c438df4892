"""Text-to-text encoder-decoders: BART, Marian, Pegasus, M2M-100 and others."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
import transformers

from nbtools.bundle.specs import EncoderInputSpec
from nbtools.conversion.family import Family, has_head
from nbtools.conversion.options import Options
from nbtools.conversion.plan import SOURCE_LENGTH, Plan
from nbtools.models import decoder
from nbtools.models.common.encoder_decoder import EncoderDecoder
from nbtools.models.common.forward_plan import count_positions
from nbtools.models.common.tiny import build_tiny_seq2seq


def matches(config: transformers.PreTrainedConfig, classes: Sequence[str]) -> bool:
    """Tell whether a checkpoint is an encoder-decoder with a language-model head."""
    mapping = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    is_known = config.is_encoder_decoder and type(config) in mapping
    return is_known and has_head(mapping, config, classes, "WithLMHeadModel")


def plan(model: transformers.PreTrainedModel, options: Options) -> Plan:
    encoder = model.get_encoder()
    # FSMT's encoder is a plain module, with neither a config nor this method.
    owner = encoder if isinstance(encoder, transformers.PreTrainedModel) else model
    vocab_size = owner.get_input_embeddings().weight.shape[0]
    source = EncoderInputSpec(
        "input_ids",
        "text",
        True,
        vocab_size,
        count_positions(encoder, owner.config, "encoder"),
        *_find_default_decoder_input(model),
    )
    return EncoderDecoder(model, source, [SOURCE_LENGTH]).plan(options.layout)


def _find_default_decoder_input(model: transformers.PreTrainedModel) -> tuple[int | None, int | None]:
    """Find how the model shifts `input_ids` right when it gets no `decoder_input_ids`. Most refuse such a call.

    Returns:
        `EncoderInputSpec`'s `shifted_after` and `rotated_before`.
    """
    start, pad = (getattr(model.config, name, None) for name in ("decoder_start_token_id", "pad_token_id"))

    def starts_with(token_id: int | None) -> bool:
        inputs = {"input_ids": torch.tensor([[3, 4, 5]]), "use_cache": False, "return_dict": True}
        with suppress(ValueError, TypeError, RuntimeError), torch.no_grad():
            default = model(**inputs).logits
            return torch.equal(default, model(**inputs, decoder_input_ids=torch.tensor([[token_id, 3, 4]])).logits)
        return False

    return (start, None) if starts_with(start) else (None, pad if starts_with(5) else None)


FAMILY = Family(
    name="seq2seq",
    tasks=("text2text-generation", "text2text-generation-with-past", "summarization", "translation"),
    auto_class=transformers.AutoModelForSeq2SeqLM,
    matches=matches,
    plan=plan,
    patches=decoder.patches,
    tiny={"bart": partial(build_tiny_seq2seq, "bart")},
)
