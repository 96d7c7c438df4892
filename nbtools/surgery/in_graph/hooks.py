"""What `generation_loop` and `generation_op` need to know about a model.

A model whose `generate` does more than transformers' standard one subclasses `SingleFileHooks` in its own folder, and
returns the subclass from its task's `create_single_file_hooks`. Hooks must not import torch or transformers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, cast

from nbtools.bundle.bundle import Bundle
from nbtools.surgery.builder import Symbol
from nbtools.surgery.in_graph.decoder import InlinedDecoder
from nbtools.surgery.task_hooks import find_task

PLACEHOLDER = -1
"""In a decoder prompt, stands for a token that the file predicts before the search starts, such as the language."""

SettingInputs = dict[str, Symbol]
"""The loop's `max_new_tokens` and optional inputs, by name. Those that its kind of search lacks are absent."""


@dataclass(frozen=True)
class LoopInputs:
    """The inputs of a `generation_loop` file. `prompt` is what the decoder starts from."""

    encoder_input: Symbol | None
    encoder_mask: Symbol | None
    prompt: Symbol
    prompt_mask: Symbol
    settings: SettingInputs


BuildSearch = Callable[[LoopInputs], dict[str, Symbol]]
"""Builds one run of the encoder and the search, and returns its outputs by name. `sequences` start with the prompt."""


@dataclass(frozen=True)
class OperatorModelType:
    """One of the model types of ONNX Runtime's search operators. It decides the inputs and outputs of the subgraphs.

    Attributes:
        name: ONNX Runtime's name for it.
        code: The value of the operator's attribute `model_type`.
        has_encoder: Whether the operator has an encoder subgraph.
        reads_features: Whether the encoder reads fixed-size features without a mask, in place of token ids. The
            decoder's prompt is then an input of the operator, and the encoder subgraph also runs its prefill.
        needs_equal_outer_reads: Whether the operator fails unless both subgraphs read the same values of the main
            graph.
    """

    name: str
    code: int
    has_encoder: bool
    reads_features: bool = False
    needs_equal_outer_reads: bool = False


GPT = OperatorModelType("gpt", 0, has_encoder=False)
T5 = OperatorModelType("t5", 1, has_encoder=True)


class SingleFileHooks:
    """The model-specific parts of a single file. The defaults serve decoders and encoder-decoders like T5."""

    prompt_settings: ClassVar[tuple[str, ...]] = ()
    """The extra keywords of the model's `generate`, which `build_decoder_prompt` reads and the search does not."""
    max_length_includes_prompt: ClassVar[bool] = True
    """Whether the model's `generate` counts the decoder's prompt against `max_length`."""
    features_comment: ClassVar[str] = "from the processor"
    """Says where an encoder input other than token ids comes from, in the printed code that runs the file."""
    placeholder_name: ClassVar[str] = "prompt"
    """What a `PLACEHOLDER` stands for. It names the nodes that predict it."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle

    @property
    def positions_skip_padding(self) -> bool:
        """Whether the decoder's position ids count only the tokens that its mask keeps."""
        spec = self.bundle.text_spec
        return not spec.encoder_input and spec.generate_positions == "mask"

    def build_decoder_prompt(self, start_token: int, user_settings: Mapping[str, Any]) -> list[int]:
        """Build the default prompt of an encoder-decoder's decoder. It may hold a `PLACEHOLDER`."""
        return [start_token]

    @property
    def can_fill_placeholders(self) -> bool:
        """Whether the file should accept a `PLACEHOLDER` in a prompt, and call `fill_placeholders`."""
        return False

    def fill_placeholders(self, prompt: Symbol, decoder: InlinedDecoder, start_token: int) -> Symbol:
        """Build the nodes that replace each `PLACEHOLDER` in `prompt` with a predicted token."""
        return prompt

    def normalize_loop_settings(
        self, saved_settings: dict[str, Any], user_settings: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Rewrite both sets of settings so that a standard search reads them as the model's `generate` does."""
        return saved_settings, user_settings

    def wrap_loop_search(self, inputs: LoopInputs, build_search: BuildSearch) -> dict[str, Symbol]:
        """Build the outputs of a `generation_loop` file. A model may run the search several times, or edit it."""
        return build_search(inputs)

    @property
    def operator_model_type(self) -> OperatorModelType | None:
        """The model type for `generation_op`, or `None` if the search operators cannot run this model."""
        encoder_input = self.bundle.text_spec.encoder_input
        if encoder_input is None:
            return GPT
        return T5 if encoder_input.kind == "text" else None

    def describe_operator_differences(self, decoder_prompt: Sequence[int]) -> list[str]:
        """List what the model's own `generate` does and a `generation_op` file does not, as notes for the user."""
        return []


class _TaskWithHooks(Protocol):
    """A task that generates text. This is not in `TaskHooks`, because that module would have to import this one."""

    def create_single_file_hooks(self, bundle: Bundle) -> SingleFileHooks: ...


def find_hooks(bundle: Bundle) -> SingleFileHooks:
    """Ask the task of a model that generates text for its hooks."""
    return cast(_TaskWithHooks, find_task(bundle)).create_single_file_hooks(bundle)
