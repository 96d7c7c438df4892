"""What an export records about its model, so that inputs can be checked and filled in without PyTorch.

These classes are part of the saved format. An `alias` is the key of a field in the manifest.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import Field

Plain = bool | int | float | str
Size = TypeVar("Size", bound=int | str)
Limit = Literal["rows", "length", "source_length"]


@dataclass(frozen=True)
class LengthRules:
    """The lengths at which a decoder changes its behaviour, or is no longer verified. `TextSpec` explains each."""

    thresholds: tuple[int, ...] = ()
    rope_changes_after: int | None = None
    rebuilds_cache_after: int | None = None
    verified_limits: Mapping[Limit, int] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelSpec:
    """The spec of a plain ONNX file, of which nothing is known, and the base of the others.

    Its members are the defaults for what any model may declare. Shared code reads those, and so never has to ask
    which kind of model it has.
    """

    is_exported: ClassVar[bool] = False
    """Whether nbtools made the graphs, and so can vouch for their axis names."""
    is_fed_by_name: ClassVar[bool] = False
    """Whether some inputs are fed under the names that they were exported with, and not by roles."""

    @property
    def length_rules(self) -> LengthRules:
        return LengthRules()

    @property
    def min_tolerances(self) -> Mapping[str, float]:
        """For outputs too narrow to show their own scale: the tolerance over all of the export's test cases."""
        return {}

    @property
    def task_name(self) -> str:
        """The key in `nbtools.tasks.TASKS` of the task that runs this model."""
        return "onnx_file"


@dataclass(frozen=True)
class EncoderInputSpec:
    """The input of an encoder-decoder's encoder."""

    name: str
    """The PyTorch model's keyword for it."""
    kind: Literal["text", "audio", "image"]
    is_masked: bool
    """Whether it varies in length, and so has a mask."""
    vocab_size: int | None = None
    longest: int | None = None
    shifted_after: int | None = None
    """Set if the decoder's default input is the encoder input shifted right, after this token, as in BART."""
    rotated_before: int | None = None
    """Set if it is shifted after its own last token, as in mBART. This is the pad token, which does not count."""


@dataclass(frozen=True)
class MediaSpec:
    """The images or audio that a multimodal decoder's prompt may hold. Inputs go by the PyTorch model's keywords."""

    kind: Literal["image", "audio"]
    token_id: int
    """The placeholder token, each of which is replaced by one embedding from the encoder."""
    values: str
    layout: Literal["whole", "tiles", "anyres", "patches", "strip", "padded_patches", "cropped"]
    """How `values` holds a batch: items of one size; the tiles of each row, or of each image, padded with zeros; the
    patches of all images in one list, or side by side in one picture, or of each image, padded; or images padded to one
    size."""
    shape: tuple[int, ...]
    """The fixed axes at the end of `values`. For cropped images and strips, those before the axes that vary."""
    mask: str | None = None
    sizes: str | None = None
    """The input with each image's size, in patches or in pixels, or if padded patches have no mask, with each
    patch's column and row."""
    size_step: int = 1
    """What those sizes are a multiple of."""
    feature_size: int = 0
    dummy_items: tuple[tuple[int, int, int], ...] = ()
    """Sizes for dummy inputs, as `draw_item` takes them, each followed by its number of placeholder tokens."""
    reserved_token_ids: tuple[int, ...] = ()
    """The tokens that mark images, audio or video, and that dummy text therefore avoids."""
    token_type_inputs: tuple[str, ...] = ()
    """The inputs that say which tokens are placeholders, for the attention mask or the positions."""
    position_axes: int = 0
    """For multimodal RoPE, how many positions each token has."""
    most_tiles: int = 0
    """For anyres, the tiles of the largest grid, with the overview."""
    extras: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Further inputs of the encoder, each with its shape for one item. One with no axes is a whole number."""

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.values, self.mask, self.sizes, *self.extras)))

    def compute_mask_shape(self, shape: tuple[Size, ...]) -> tuple[Size, ...]:
        """From the shape of `values`, leave out the colours of an image, or the features of a patch or a frame."""
        axis = len(shape) - (1 if self.layout == "padded_patches" else 3 if self.kind == "image" else 2)
        return shape[:axis] + shape[axis + 1 :]

    def describe_shape(self) -> tuple[int | str, ...]:
        """Return the shape of `values`, with names for the axes that vary."""
        if self.layout == "cropped":
            return ("num_images", *self.shape, "height", "width")
        if self.layout == "strip":
            return (1, *self.shape, "strip_width")
        whole = "num_images" if self.kind == "image" else "num_recordings"
        leading = {
            "whole": (whole,),
            "tiles": ("batch_size", "num_tiles"),
            "anyres": (whole, "num_tiles"),
            "patches": ("num_patches",),
            "padded_patches": (whole, "num_patches"),
        }
        return (*leading[self.layout], *self.shape)


@dataclass(frozen=True)
class TextSpec(ModelSpec):
    """A causal language model, which may also read images or audio, or an encoder-decoder."""

    is_exported: ClassVar[bool] = True

    vocab_size: int
    declared_positions: int | None = None
    """The config's limit on positions."""
    has_position_table: bool = False
    """Whether that limit is a hard one, because positions index an embedding table."""
    default_positions: Literal["count", "mask"] | None = "count"
    """What the PyTorch model takes when given no positions: a plain count, a count of real tokens, or neither."""
    encoder_input: Annotated[EncoderInputSpec | None, Field(alias="source")] = None
    thresholds: tuple[int, ...] = ()
    """The total lengths, in rising order, beyond which the config changes the model's behaviour: attention windows and
    chunks, RoPE switches, T5's largest distance. A test crosses one by going from that length to a greater one."""
    rope_changes_after: int | None = None
    """Set for longrope and dynamic RoPE. A forward pass takes its frequencies from the largest position in the whole
    batch, and they change once that position reaches this number. From there on, a token's logits depend on the other
    rows, and on how many tokens share its pass."""
    has_dynamic_rope: bool = False
    """Whether the frequencies go on changing with each further position. Longrope switches only once."""
    rebuilds_cache_after: int | None = None
    """Set if the model's own `generate` discards its KV cache on the way past this length, as Phi-3 does for longrope.
    When the cache holds at most this many tokens and a step would bring it to more, that step runs the whole sequence
    again as one prefill, with the same mask and positions. Padding counts, so all rows do it in the same step. A longer
    prompt never causes it. `Decoder` does the same by itself."""
    generate_positions: Literal["count", "mask"] = "mask"
    """The positions in the model's own `generate`. transformers counts them from the mask, but passes none to a
    `forward` that hides `position_ids` in `**kwargs`, and such a model then counts its padding too."""
    ignored_inputs: tuple[str, ...] = ()
    """Keywords that the PyTorch model accepts and ignores, such as a tokenizer's `token_type_ids` for Llama."""
    zero_default_inputs: tuple[str, ...] = ()
    """Keywords that it reads, and for which all zeros is the same as leaving them out, which is what the graph does."""
    verified_limits: Mapping[Limit, int] = field(default_factory=dict)
    """Where tracing assumed something of a size that was too large to try: the largest size for which it holds."""
    media: MediaSpec | None = None

    @property
    def task_name(self) -> str:
        if self.media:
            return "multimodal"
        return "causal_lm" if self.encoder_input is None else "seq2seq"

    @property
    def length_rules(self) -> LengthRules:
        return LengthRules(self.thresholds, self.rope_changes_after, self.rebuilds_cache_after, self.verified_limits)


@dataclass(frozen=True)
class Axis:
    """The sizes that a dynamic axis may have."""

    typical: int
    """The size for dummy inputs."""
    least: int = 1
    longest: int | None = None


@dataclass(frozen=True)
class InputSpec:
    """One input of a forward model."""

    kind: Literal["ids", "mask", "values"]
    """Ids index a table, and are refused outside `span`. A mask holds ones, and zeros for padding."""
    shape: tuple[int | str, ...]
    dtype: str = "float32"
    span: tuple[float, float] = (-1, 2)
    """The least and the greatest value of a dummy input."""
    default: int | None = None
    """The value that fills it when it is left out."""
    empty_along: int | None = None
    """Set if, left out, it reaches the graph with no entries along this axis."""


@dataclass(frozen=True)
class FixedShapes:
    """What `fix_shapes` has fixed, and what `run` needs to pad smaller inputs."""

    sizes: dict[str, int]
    outputs: dict[str, tuple[int | str | None, ...]]
    """Each output's shape as formulas over the axes, by which the padding is cut off again."""
    paddable: dict[str, bool] = field(default_factory=dict)
    """For each axis that `fix_shapes` tried: whether padding along it left the outputs as they were."""


@dataclass(frozen=True)
class AudioSpec:
    """What the generation loop has to know about a text-to-audio model."""

    kind: Literal["speech", "music"]
    sampling_rate: int | None
    """`None` for speech that ends at the spectrogram."""
    codebooks: int = 0
    keep_rate: float = 0
    """The fraction of units that a speech prenet's dropout keeps."""
    vocoder_id: str | None = None
    vocoder_revision: str | None = None


@dataclass(frozen=True)
class ForwardSpec(ModelSpec):
    """A model that does not generate text: one of a single forward pass, or one that generates audio."""

    is_exported: ClassVar[bool] = True
    is_fed_by_name: ClassVar[bool] = True

    inputs: dict[str, InputSpec]
    """By the model's keywords, which are also the graphs' names for them."""
    axes: dict[str, Axis]
    outputs: tuple[str, ...]
    """Those of the model. What only passes from one graph to the next is not among them."""
    settings: dict[str, tuple[Plain, ...]] = field(default_factory=dict)
    """Other keywords of the model, each with the values at which the graphs support it."""
    passed: dict[str, Plain] = field(default_factory=dict)
    """Those that the model got while it was traced, and that the reference needs too."""
    ignored: tuple[str, ...] = ()
    """Keywords that come from the processor, and that the model does not read either."""
    processor: str | None = None
    """The name of its class in transformers."""
    tolerances: Annotated[dict[str, float], Field(alias="rounding")] = field(default_factory=dict)
    fixed: FixedShapes | None = None
    audio: Annotated[AudioSpec | None, Field(alias="sound")] = None

    @property
    def task_name(self) -> str:
        return "forward" if self.audio is None else "text_to_audio"

    @property
    def min_tolerances(self) -> Mapping[str, float]:
        return self.tolerances

    @property
    def typical_sizes(self) -> dict[str, int]:
        """The size of each axis in a dummy input."""
        return {name: axis.typical for name, axis in self.axes.items()} | (self.fixed.sizes if self.fixed else {})
