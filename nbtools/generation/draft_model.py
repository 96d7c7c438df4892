"""The draft model of speculative decoding, and the checks that it fits the model that it drafts for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nbtools.base.errors import Error
from nbtools.bundle.specs import TextSpec
from nbtools.runtime.engine import Engine
from nbtools.runtime.layout import find_rollback_obstacle

if TYPE_CHECKING:
    from nbtools.generation.configs import Configs
    from nbtools.generation.generator import Generator

DRAFT_ADVICE = "Pass a session with the same tokenizer, or a previewed step such as s.preview(S.quantize_weights())."


@dataclass(frozen=True)
class DraftModel:
    """What was passed as `assistant_model=`.

    Attributes:
        engine: Its graphs.
        generator: Its generator, with its spec and its tokenizer.
        shares_prefill: Whether it is the target model with rounded weights. It then starts from a copy of the target's
            KV cache, and runs neither the encoder nor the prompt.
    """

    engine: Engine
    generator: Generator
    shares_prefill: bool = False

    def validate(self, target: Generator) -> None:
        """Refuse a draft model that cannot draft for `target`."""
        mine, theirs = self.generator.spec, target.spec
        if mine.vocab_size != theirs.vocab_size:
            raise Error(
                f"assistant_model has another vocabulary: {mine.vocab_size:,} tokens, where this model has "
                f"{theirs.vocab_size:,}. {DRAFT_ADVICE}"
            )
        if difference := _compare_vocabularies(self.generator.configs, target.configs):
            raise Error(f"assistant_model has another vocabulary: {difference}. {DRAFT_ADVICE}")
        if (reads := _describe_input(mine)) != (given := _describe_input(theirs)):
            raise Error(f"assistant_model reads {reads}, and this model {given}. Pass a draft model of the same kind.")
        if obstacle := find_rollback_obstacle(self.engine.bundle):
            raise Error(f"assistant_model cannot draft, since {obstacle}. Pass a model that has only a KV cache.")


def _compare_vocabularies(draft: Configs, target: Configs) -> str | None:
    """Describe the first token that the two tokenizers number differently, if both models have one."""
    if draft is target or draft.tokenizer is None or target.tokenizer is None:
        return None
    mine, theirs = draft.vocabulary, target.vocabulary
    if mine == theirs:
        return None
    token, _ = min(mine.items() ^ theirs.items(), key=lambda pair: pair[::-1])
    ids = [f"the id {each[token]}" if token in each else "no id" for each in (mine, theirs)]
    return f"the token {token!r} has {ids[0]} there, and {ids[1]} in this model"


def _describe_input(spec: TextSpec) -> str:
    if source := spec.encoder_input:
        vocabulary = f" with a vocabulary of {source.vocab_size:,}" if source.vocab_size else ""
        return f"{source.name} through an encoder{vocabulary}"
    if spec.media:
        return f"a prompt with {', '.join(spec.media.input_names)}"
    return "a prompt of text"
