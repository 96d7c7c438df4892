"""Any other model with a plain forward pass. Its inputs come from a sample, and its dynamic axes from trying."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from nbtools.base.errors import Error
from nbtools.bundle.bundle import MODEL
from nbtools.bundle.specs import Axis, InputSpec, Plain
from nbtools.conversion.family import ANY_HEAD, is_masked_lm
from nbtools.conversion.loading.assets import get_config
from nbtools.conversion.loading.dummy_inputs import list_keywords, try_forward
from nbtools.conversion.loading.omissions import note_dropped_outputs
from nbtools.conversion.options import Options
from nbtools.conversion.outputs import flatten_outputs, name_tensor_outputs
from nbtools.conversion.plan import BATCH, LENGTH, Plan
from nbtools.conversion.source_location import track_modules
from nbtools.conversion.tracing.blocks import find_stack
from nbtools.data.cases import LONG_TEXT
from nbtools.data.dummy_inputs import as_sentences
from nbtools.data.inputs import Arrays
from nbtools.models.common.forward_family import HEADS, ForwardFamily
from nbtools.models.common.forward_plan import BATCH_AXIS, Signature, list_settings, text_axis
from nbtools.models.common.tiny import build_byte_tokenizer, build_seeded, build_tiny_config
from nbtools.models.general.axes import DynamicAxis, find_axes, is_mask, resize_inputs
from nbtools.models.general.sample import ADVICE, prepare_sample
from nbtools.models.patches import list_architecture_patches
from nbtools.patching import apply_patches
from nbtools.patching.size_state import restore_sizes

_USUAL_DEFAULTS = {"attention_mask": 1, "decoder_attention_mask": 1, "pixel_mask": 1, "token_type_ids": 0}
_ROWS_FROM_SAMPLE = 16
_MAX_PROBED_ELEMENTS = 1_000_000


class _EmbeddingLookup(NamedTuple):
    """An input that indexes an embedding table of `rows` rows. `is_whole` is false if only a slice of it does."""

    name: str
    rows: int
    is_whole: bool


@dataclass
class _Probe:
    """Plans a model by running it on variations of one sample."""

    model: torch.nn.Module
    sample: Arrays
    settings: dict[str, Plain]

    def check_outputs(self) -> None:
        """Run the sample, and raise if that gives no tensor."""
        if not self._outputs:
            raise Error(f"{type(self.model).__name__} returns no tensor. Return one, or a tuple or dict of them.")

    def plan(self) -> Plan:
        self.check_outputs()
        found = find_axes(self.sample, lambda arrays: self._try_run(arrays) is not None)
        needed = {name: each for name, each in found.items() if each.places[0][1] == 0 or name.endswith(LENGTH)}
        if needed == found:
            return self._plan(found)
        fixed = ", ".join(f"{name}={each.size}" for name, each in found.items() if name not in needed)
        fixed_plan = self._plan(needed)
        if "pixel_values" in self.sample and getattr(get_config(self.model), "window_size", None):
            # Swin pads and shifts its windows in every block. With open sides, two tiny blocks take minutes.
            return replace(
                fixed_plan,
                notes=(*fixed_plan.notes, f"The graph takes only {fixed}, since its attention is in windows."),
            )
        fixed_plan = replace(
            fixed_plan, notes=(*fixed_plan.notes, f"The graph takes only {fixed}, since other sizes did not work.")
        )
        return replace(self._plan(found), fallback=fixed_plan)

    def _plan(self, found: Mapping[str, DynamicAxis]) -> Plan:
        names = {place: name for name, each in found.items() for place in each.places}
        inputs = {name: self._spec(name, names) for name in self.sample}
        axes = {name: self._axis(name, each) for name, each in found.items()}
        lengths = {
            name: _list_test_sizes(axes[name], each, nth)
            for nth, (name, each) in enumerate(found.items())
            if each.places[0][1]
        }
        signature = Signature(inputs, axes, lengths, partial(self._keep_sample_integers, inputs))
        is_known = isinstance(self.model, transformers.PreTrainedModel)
        stacks = find_stack(self.model, self.model) if is_known else ()
        part = signature.part(MODEL, inputs, self._outputs, overrides=self.settings, stacks=stacks, is_guessed=True)
        usual = list_settings(self.model.config) if is_known else {}
        honoured = {**usual, **{name: (each,) for name, each in self.settings.items()}}
        dropped = [name for name in self._returned if name not in self._outputs]
        notes = note_dropped_outputs(dropped, "A graph gives only tensors.")
        return replace(signature.plan([part], settings=honoured), notes=tuple(notes))

    def _spec(self, name: str, names: Mapping[tuple[str, int], str]) -> InputSpec:
        array, text = self.sample[name], get_config(self.model).get_text_config()
        shape = tuple(names.get((name, at), size) for at, size in enumerate(array.shape))
        spec = InputSpec("values", shape, array.dtype.name, default=self._defaults.get(name))
        if is_mask(name, array):
            return replace(spec, kind="mask")
        table = "vocab_size" if name.endswith("input_ids") else "type_vocab_size" if name == "token_type_ids" else ""
        lookups = [each for each in self._lookups if each.name == name]
        if size := getattr(text, table, None) or min((each.rows for each in lookups if each.is_whole), default=0):
            return replace(spec, kind="ids", span=(0, size - 1))
        if lookups and self._try_run(
            {**self.sample, name: np.full_like(array, last := min(each.rows for each in lookups) - 1)}
        ):
            return replace(spec, span=(0, last))
        is_blank = array.dtype.kind == "f" and array.min() == array.max()
        return spec if is_blank else replace(spec, span=(float(array.min()), float(array.max())))

    def _axis(self, name: str, found: DynamicAxis) -> Axis:
        typical = found.size if found.size > 1 else found.other
        if found.places[0][1] == 0:
            return BATCH_AXIS
        config = get_config(self.model).get_text_config()
        if name.endswith(LENGTH) and config.model_type:
            return text_axis(self.model, config, typical)
        return Axis(typical, longest=None if config.model_type else self._find_limit(found))

    def _find_limit(self, found: DynamicAxis) -> int | None:
        """Find the length of a position table: a size at which the model runs, and beyond which it does not."""

        def runs(size: int) -> bool:
            return self._try_run(resize_inputs(self.sample, dict.fromkeys(found.places, size))) is not None

        per_step = sum(self.sample[name].size for name, _ in found.places) // found.size
        if per_step * LONG_TEXT > _MAX_PROBED_ELEMENTS or runs(LONG_TEXT):
            return None
        dims = {dim for tensor in (*self.model.parameters(), *self.model.buffers()) for dim in tensor.shape}
        sizes = sorted((dim for dim in dims if max(found.size, found.other) <= dim < LONG_TEXT), reverse=True)
        return next((size for size in sizes if runs(size) and not runs(size + 1) and not runs(2 * size)), None)

    def _keep_sample_integers(self, inputs: Mapping[str, InputSpec], arrays: Arrays) -> Arrays:
        """Keep the sample's values for integers of unknown meaning, since random ones may be out of order or range."""
        kept = [name for name, each in inputs.items() if each.kind == "values" and arrays[name].dtype.kind != "f"]
        sizes = {(name, at): size for name in kept for at, size in enumerate(arrays[name].shape)}
        own = resize_inputs({name: self.sample[name] for name in kept}, sizes)
        for name in (name for name in kept if own[name].ndim and inputs[name].shape[0] == BATCH):
            # Beyond the first rows of a large batch they are random, or all the rows would take the same branch.
            own[name][_ROWS_FROM_SAMPLE:] = arrays[name][_ROWS_FROM_SAMPLE:]
        return as_sentences(get_config(self.model).get_text_config())(arrays) | own

    @cached_property
    def _returned(self) -> dict[str, Any]:
        return self._run(self.sample)

    @cached_property
    def _outputs(self) -> dict[str, Any]:
        return name_tensor_outputs(self._returned)

    @cached_property
    def _lookups(self) -> list[_EmbeddingLookup]:
        """The inputs that a plain `nn.Module` looks up in an embedding. Any row index is a valid dummy value."""
        tensors, found = {name: torch.tensor(each) for name, each in self.sample.items()}, list[_EmbeddingLookup]()

        def watch(module: Any, arguments: tuple[Any, ...]) -> None:
            if isinstance(module, torch.nn.Embedding) and arguments:
                ids = arguments[0]
                for name, tensor in tensors.items():
                    if tensor.untyped_storage().data_ptr() == ids.untyped_storage().data_ptr():
                        found.append(_EmbeddingLookup(name, module.num_embeddings, ids.numel() == tensor.numel()))

        if not isinstance(self.model, transformers.PreTrainedModel):
            with torch.nn.modules.module.register_module_forward_pre_hook(watch), torch.no_grad():
                self.model(**tensors, **self.settings)
        return found

    @cached_property
    def _defaults(self) -> dict[str, int]:
        """The usual default values of masks and token types, where omitting the input really gives the same output."""
        defaults = {}
        for name in self.sample.keys() & _USUAL_DEFAULTS.keys():
            filled = self._try_run({**self.sample, name: np.full_like(self.sample[name], _USUAL_DEFAULTS[name])})
            without = self._try_run({other: array for other, array in self.sample.items() if other != name})
            if filled and without and all(torch.allclose(filled[key], without[key], atol=1e-4) for key in filled):
                defaults[name] = _USUAL_DEFAULTS[name]
        return defaults

    def _run(self, arrays: Arrays) -> dict[str, Any]:
        with torch.no_grad(), apply_patches([restore_sizes(self.model)]):
            tensors = {name: torch.tensor(each) for name, each in arrays.items()}
            return flatten_outputs(self.model(**tensors, **self.settings))

    def _try_run(self, arrays: Arrays) -> dict[str, Any] | None:
        try:
            outputs = name_tensor_outputs(self._run(arrays))
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError, AttributeError):
            return None
        return outputs if outputs.keys() == self._outputs.keys() else None


def _list_test_sizes(axis: Axis, found: DynamicAxis, nth: int) -> list[int]:
    """List the sizes to trace and verify at. The first two are known to run. `nth` makes each axis differ."""
    part, odd = max(1, axis.typical * (1 + nth % 2) // 4), max(66, axis.typical + 37) + nth
    return [min(size, axis.longest or size) for size in (axis.typical, found.other, 1, part, odd)]


def plan(model: torch.nn.Module, options: Options) -> Plan:
    is_generator = getattr(model, "can_generate", bool)() and not is_masked_lm(
        get_config(model), [type(model).__name__]
    )
    if options.sample is None and options.task is None and is_generator:
        raise Error(
            f"{type(model).__name__} generates in a way that no family covers. To export one forward pass of it, "
            f"pass task={ANY_HEAD!r}."
        )
    sample, settings = prepare_sample(model, options.sample, options.processor)
    parameters = inspect.signature(model.forward).parameters
    if required := [
        name
        for name, each in parameters.items()
        if each.default is each.empty and each.kind < each.VAR_POSITIONAL and name not in {**sample, **settings}
    ]:
        raise Error(f"{type(model).__name__} also needs {', '.join(required)}. {ADVICE}")
    if "use_cache" in parameters or ("use_cache" in list_keywords(model) and get_config(model).model_type):
        settings.setdefault("use_cache", False)
    if isinstance(model, transformers.PreTrainedModel) and not model.config.return_dict:
        settings.setdefault("return_dict", True)
    if options.sample is not None:
        return _Probe(model, sample, settings).plan()
    return _plan_with_dummy_inputs(model, sample, settings)


def _plan_with_dummy_inputs(model: torch.nn.Module, sample: Arrays, settings: dict[str, Plain]) -> Plan:
    """Plan on inputs that were guessed from the config. If the model refuses them, the guess is at fault."""
    if "input_ids" in sample and "pixel_values" in sample and not try_forward(model, {**sample, **settings}):
        text = {name: array for name, array in sample.items() if not name.startswith("pixel_")}
        if try_forward(model, {**text, **settings}):
            planned = _Probe(model, text, settings).plan()
            note = f"The graph takes only text, since the model refused a dummy image. {ADVICE}"
            fallback = planned.fallback and replace(planned.fallback, notes=(note, *planned.fallback.notes))
            return replace(planned, notes=(note, *planned.notes), fallback=fallback)
    probe, shapes = _Probe(model, sample, settings), ", ".join(f"{name} {each.shape}" for name, each in sample.items())
    with track_modules(
        model, "running PyTorch", f"It was given dummy inputs, which may not suit it: {shapes}. {ADVICE}"
    ):
        probe.check_outputs()
    return probe.plan()


def build_tiny(model_type: str, head: str, processor: Any, **settings: Any) -> transformers.PreTrainedModel:
    config = build_tiny_config(model_type, **settings)
    return build_seeded(lambda: getattr(transformers, head).from_config(config), processor())


def _build_tiny_image_processor() -> Any:
    return transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})


_CLASSIFIER = "AutoModelForImageClassification"

FAMILY = ForwardFamily(
    name="general",
    tasks=(ANY_HEAD, *HEADS),
    matches=lambda config, classes: True,
    plan=plan,
    patches=list_architecture_patches,
    exports_every_output=True,
    own_options={"sample": "a model with a plain forward pass; task='forward' exports any model that way"},
    tiny={
        "bert": partial(build_tiny, "bert", "AutoModel", build_byte_tokenizer),
        "vit": partial(
            build_tiny, "vit", _CLASSIFIER, _build_tiny_image_processor, image_size=32, patch_size=8, num_labels=10
        ),
        "resnet": partial(
            build_tiny,
            "resnet",
            _CLASSIFIER,
            _build_tiny_image_processor,
            embedding_size=8,
            hidden_sizes=[16, 32],
            depths=[1, 1],
            num_labels=10,
        ),
    },
)
