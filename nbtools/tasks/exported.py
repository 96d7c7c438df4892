"""What the tasks share whose graphs were exported from a PyTorch model."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtools.base.arguments import refuse_misspelt, validate_max_kl
from nbtools.base.errors import Error
from nbtools.base.imports import preload
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.data.text import pad_rows, parse_token_id_rows
from nbtools.graph.renames import original_names
from nbtools.graph.values import name_of
from nbtools.parity.case import ParityCase
from nbtools.parity.checker import ParityChecker, Samples
from nbtools.parity.result import Parity
from nbtools.runtime.engine import Engine
from nbtools.tasks.task import Keywords, ParityContext, Task

if TYPE_CHECKING:
    from nbtools.conversion.family import Family

# An encoder-decoder's graphs each have their own `input_ids` and `attention_mask`.
_SEQ2SEQ_KEYWORDS: dict[Role | None, str] = {
    Role.TOKENS: "decoder_input_ids",
    Role.MASK: "decoder_attention_mask",
    Role.POSITIONS: "decoder_position_ids",
    Role.ENCODER_MASK: "attention_mask",
}


class ExportedTask(Task):
    """A model with a PyTorch reference, against which it is verified and compared."""

    has_pytorch_model = True

    def run(self, engine: Engine, inputs: Keywords) -> dict[str, Any]:
        if not isinstance(inputs.get("use_cache"), int | np.bool_ | None):
            raise Error(f"use_cache must be True or False, not {inputs['use_cache']!r:.40}.")
        bundle = engine.bundle
        outputs = super().run(engine, self._to_model_keywords(bundle, inputs))
        for part, model in bundle.items():
            renamed = bundle.named(part, Role.LOGITS, Role.LAST_LOGITS).keys() & original_names(model)
            outputs |= {name: outputs["logits"] for name in renamed if "logits" in outputs}
        return outputs

    def _to_model_keywords(self, bundle: Bundle, given: Keywords) -> dict[str, Any]:
        """A renamed input answers to its new name, and to the PyTorch model's keyword unless that is now another's."""
        keywords = {}
        for part, model in bundle.inside.items():
            ports, originals = bundle.inside.ports.get(part, {}), original_names(model)
            for name in originals.keys() & map(name_of, model.graph.inputs):
                role = ports[name].role if name in ports and self.generates_text and self.has_encoder else None
                keywords[name] = _SEQ2SEQ_KEYWORDS.get(role, originals[name])
        translated = {keywords.get(name, name): value for name, value in given.items()}
        if len(translated) < len(given):
            name = next(name for name in given if keywords.get(name, name) in given.keys() - {name})
            raise Error(f"{name} and {keywords[name]} are one input, under its new and its old name. Pass only one.")
        return translated

    def load_reference(self, source: Any, revision: str | None = None) -> Any:
        preload("nbtools.conversion.loading.model")
        from nbtools.conversion.loading.model import load_reference

        return load_reference(source, self._list_reference_families(), self.start.origin.task, revision)

    def _list_reference_families(self) -> Collection[Family]:
        """The families that may claim the reference's checkpoint."""
        return self._load_families().values()

    def parity(
        self, context: ParityContext, bundle: Bundle, before: Bundle, inputs: Any, reference: Any, keywords: Keywords
    ) -> Parity:
        # Loaded anew, so that the verdict is on the graphs as they are, even if someone has edited them in place.
        context.engines.clear()
        samples = self.compare_samples(context, bundle, inputs, reference, keywords)
        engine = context.engines.get(bundle).with_original_names()
        return ParityChecker(context.log, engine, context.log.list_steps(bundle), samples).conclude()

    def compare_samples(
        self, context: ParityContext, bundle: Bundle, inputs: Any, reference: Any, keywords: Keywords
    ) -> Samples:
        """Compare with PyTorch on `inputs` or the built-in samples, without the further test cases."""
        settings = self._to_model_keywords(bundle, keywords)
        inputs = self._to_model_keywords(bundle, inputs) if isinstance(inputs, dict) else inputs
        refuse_misspelt(settings, "inputs", "reference", "max_kl")
        budget = None if (max_kl := settings.pop("max_kl", None)) is None else validate_max_kl(max_kl)
        return self._compare_samples(context, bundle, inputs, reference, settings, budget)

    @abstractmethod
    def _compare_samples(
        self,
        context: ParityContext,
        bundle: Bundle,
        inputs: Any,
        reference: Any,
        keywords: Keywords,
        budget: float | None,
    ) -> Samples: ...

    def as_single_pass(self, test_case: Any) -> ParityCase:
        """`test_case` in a form in which each module runs once, as the parity of an extracted module needs."""
        single: ParityCase = test_case
        return single

    def _prepare_blame_inputs(self, inputs: Any) -> Any:
        """Rows of token ids may differ in length, as texts do."""
        inputs = super()._prepare_blame_inputs(inputs)
        is_ids_alone = isinstance(inputs, Mapping) and inputs.keys() == {"input_ids"}
        if (
            self.input_kind != "text"
            or (rows := parse_token_id_rows(inputs["input_ids"] if is_ids_alone else inputs)) is None
        ):
            return inputs
        return self._batch_token_ids(rows, is_ids_alone)

    def _batch_token_ids(self, rows: list[np.ndarray], is_ids_alone: bool) -> Any:
        if is_ids_alone and len(set(map(len, rows))) == 1:
            return {"input_ids": rows}
        return dict(zip(("input_ids", "attention_mask"), pad_rows(rows, 0, pad_left=False), strict=True))
