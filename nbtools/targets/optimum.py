"""optimum-onnx's `ORTModel` classes, which run on transformers 4."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.storage.folder_plan import Precisions
from nbtools.graph.values import dims_of
from nbtools.surgery.attention.nodes import AttentionBuilder, shaped
from nbtools.surgery.draft import Draft
from nbtools.surgery.kv_cache.common import drop_input
from nbtools.surgery.perform import BundleEditor
from nbtools.targets import interface
from nbtools.targets.merged_decoder import use_merged_decoder
from nbtools.targets.target import EXAMPLE_IDS, EXAMPLE_NEW_TOKENS, EXAMPLE_TEXT, Target, read_config, write_config
from nbtools.tasks.task import Task

_CLASSES_BY_TASK = {
    "text-classification": "ORTModelForSequenceClassification",
    "token-classification": "ORTModelForTokenClassification",
    "question-answering": "ORTModelForQuestionAnswering",
    "fill-mask": "ORTModelForMaskedLM",
    "feature-extraction": "ORTModelForFeatureExtraction",
}
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# optimum reads `num_key_value_heads` for these, and takes `num_attention_heads` for most others.
_KNOWN_GROUPED_HEADS = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "smollm3", "granite", "stablelm")


class Optimum(Target):
    """It takes models that read text: decoders, encoder-decoders, and encoders with the usual heads."""

    name = "optimum"
    library = "optimum"
    downloads_by_name = True
    reads_all_logits = True

    def check(self, bundle: Bundle, task: Task) -> None:
        if task.input_kind != "text" or not (task.generates_text or bundle.origin.task in _CLASSES_BY_TASK):
            kinds = ", ".join(("text generation", *_CLASSES_BY_TASK))
            raise self.refuse(f"it takes only models that read text, for {kinds}", "Choose another target.")
        if task.generates_text:
            if media := bundle.text_spec.media:
                raise self.refuse(f"its prompts may hold {media.values}", "Choose another target.")
            interface.check_text_graphs(self, bundle)
            if not bundle.cache.is_attention_only:
                raise self.refuse("it has convolution or recurrent state", "Choose another target.")
            return
        if not task.is_single_pass or bundle.forward_spec.inputs.keys() - set(_TEXT_INPUTS):
            raise self.refuse(f"it feeds only {', '.join(_TEXT_INPUTS)}", "Choose another target.")
        interface.check_forward_graph(self, bundle)

    def edit(self, editor: BundleEditor, task: Task) -> None:
        if not task.generates_text:
            interface.restore_exported_names(editor)
            return
        interface.prepare_decoder(editor)
        if editor.bundle.named(editor.bundle.decoder, Role.LOGITS_TO_KEEP):
            with editor.editing(editor.bundle.decoder) as draft:
                _keep_all_logits(draft)
            editor.notes.append("The decoder no longer takes logits_to_keep, and returns the logits of all positions.")
        if task.has_encoder:
            use_merged_decoder(editor)
        if not _has_expected_cache_shape(editor.bundle):
            with editor.editing(editor.bundle.decoder) as draft:
                _accept_any_empty_cache(draft)
            editor.notes.append("An empty cache may have any heads and head size, since optimum miscalculates them.")

    def write_files(self, bundle: Bundle, task: Task, precisions: Precisions) -> Mapping[str, bytes]:
        if not (config := read_config(bundle, "tokenizer_config.json")):
            return {}
        if isinstance(extra := config.get("extra_special_tokens"), list):
            del config["extra_special_tokens"]
            config["additional_special_tokens"] = extra
        # The classes of transformers 4 rebuild parts of `tokenizer.json` from files and keys that 5 does not save.
        # The general class takes it as it is. A translator's own class is needed to set its language.
        if "tokenizer.json" in bundle.assets and "src_lang" not in config:
            tokenizer = task.configs.tokenizer
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
            config["model_input_names"] = list(tokenizer.model_input_names if tokenizer else _TEXT_INPUTS[:2])
        return {"tokenizer_config.json": write_config(config)}

    def list_limits(self, bundle: Bundle, task: Task) -> list[str]:
        needs = "optimum-onnx needs transformers 4, which has to know this model type. Give it its own environment."
        return [needs, *(interface.list_cache_rebuild_limit(bundle) if task.generates_text else [])]

    def write_program(self, bundle: Bundle, task: Task) -> str:
        generator = "ORTModelForSeq2SeqLM" if task.has_encoder else "ORTModelForCausalLM"
        model_class = generator if task.generates_text else _CLASSES_BY_TASK[str(bundle.origin.task)]
        has_tokenizer = "tokenizer_config.json" in bundle.assets
        lines = [
            f"from optimum.onnxruntime import {model_class}",
            "from transformers import AutoTokenizer" if has_tokenizer else "from torch import ones_like, tensor",
            "",
            f'model = {model_class}.from_pretrained(".")',
        ]
        if has_tokenizer:
            lines += [
                'tokenizer = AutoTokenizer.from_pretrained(".")',
                f'inputs = tokenizer("{EXAMPLE_TEXT}", return_tensors="pt")',
            ]
        else:
            lines += [
                f"ids = tensor([{EXAMPLE_IDS}])  # the model came with no tokenizer",
                'inputs = {"input_ids": ids, "attention_mask": ones_like(ids)}',
            ]
        if not task.generates_text:
            return "\n".join([*lines, "print(model(**inputs))"])
        lines.append(f"tokens = model.generate(**inputs, max_new_tokens={EXAMPLE_NEW_TOKENS}, do_sample=False)[0]")
        lines.append("print(tokenizer.decode(tokens, skip_special_tokens=True))" if has_tokenizer else "print(tokens)")
        return "\n".join(lines)


def _keep_all_logits(draft: Draft) -> None:
    nodes, logits, tokens = AttentionBuilder(draft), draft.port(Role.LOGITS), draft.port(Role.TOKENS)
    drop_input(nodes, Role.LOGITS_TO_KEEP, nodes.constant([0]))
    # optimum sizes its output buffers by the names of the inputs' axes.
    if logits is not None and tokens is not None:
        logits.shape = ir.Shape([*(dims_of(tokens) or []), (dims_of(logits) or [None])[-1]])


def _has_expected_cache_shape(bundle: Bundle) -> bool:
    """Whether the empty cache that optimum makes from the config is sure to fit the graph."""
    config = read_config(bundle, "config.json")
    heads = _read_first(config, "num_attention_heads", "n_head", "num_heads", "encoder_attention_heads")
    width = _read_first(config, "hidden_size", "n_embd", "d_model")
    if not (heads and width) or config.get("multi_query"):
        return False
    kv_heads = config.get("num_key_value_heads") if config.get("model_type") in _KNOWN_GROUPED_HEADS else heads
    return interface.list_cache_shapes(bundle) == {(kv_heads, width // heads)}


def _read_first(config: Mapping[str, object], *names: str) -> int | None:
    return next((value for name in names if isinstance(value := config.get(name), int)), None)


def _accept_any_empty_cache(draft: Draft) -> None:
    """Reshape each cache input to its real heads and head size, which costs nothing for one that has them."""
    nodes = AttentionBuilder(draft)
    for entry in interface.list_cache_inputs(draft):
        rows, heads, length, head_size = dims = dims_of(entry) or []
        if isinstance(heads, int) and isinstance(head_size, int):
            uses = list(entry.uses())
            reshaped = shaped(nodes.op("Reshape", entry, [0, heads, 0, head_size]), entry, dims)
            for node, index in uses:
                node.replace_input_with(index, reshaped)
            entry.shape = ir.Shape([rows, None, length, None])
