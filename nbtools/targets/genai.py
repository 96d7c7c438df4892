"""onnxruntime-genai, which runs a decoder as its `genai_config.json` describes it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import MediaSpec
from nbtools.bundle.state import CacheLayout, StateKind
from nbtools.bundle.storage.folder_plan import Precisions, choose_file_name
from nbtools.graph.values import dims_of, name_of
from nbtools.runtime.layout import find_attention_window
from nbtools.runtime.role_runner import LOGITS
from nbtools.surgery import last_token_logits
from nbtools.surgery.attention.lengths import Lengths
from nbtools.surgery.attention.site import GROUP_QUERY
from nbtools.surgery.kv_cache.common import find_values, get_max_positions, has_group_query_cache
from nbtools.surgery.perform import BundleEditor
from nbtools.targets import interface
from nbtools.targets.media import (
    EXAMPLE_QUESTION,
    check_media_graphs,
    pass_token_types_in_embeddings,
    takes_several_items,
)
from nbtools.targets.target import (
    EXAMPLE_IDS,
    EXAMPLE_NEW_TOKENS,
    EXAMPLE_TEXT,
    Target,
    has_chat_template,
    list_end_tokens,
    read_config,
    write_config,
)
from nbtools.tasks.task import Task

_INPUTS = {
    Role.TOKENS: "input_ids",
    Role.MASK: "attention_mask",
    Role.POSITIONS: "position_ids",
    Role.POSITION_AXES: "position_ids",
}
# The models with multimodal RoPE whose positions genai's pipeline for Qwen2.5-VL computes.
_QWEN_TYPES = ("qwen2_vl", "qwen2_5_vl")
_STATE_NAMES = {
    "key": ("key", "key"),
    "value": ("value", "value"),
    "convolution": ("conv", "conv_state"),
    "recurrent": ("recurrent", "recurrent_state"),
}
# The settings that genai has too, with transformers' defaults, which are not all genai's.
_SEARCH_DEFAULTS = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "min_length": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
}
_LACKING_SETTINGS = (
    *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"),
    *("forced_bos_token_id", "forced_eos_token_id", "min_new_tokens", "min_p", "typical_p", "stop_strings"),
)


class GenAI(Target):
    """It takes a causal language model whose KV caches are all alike, and so are its other states."""

    name = "genai"
    library = "onnxruntime-genai"

    def check(self, bundle: Bundle, task: Task) -> None:
        if not task.generates_text or task.has_encoder:
            raise self.refuse("it is no causal language model", "Choose another target.")
        interface.check_text_graphs(self, bundle)
        if media := bundle.text_spec.media:
            check_media_graphs(self, bundle)
            if _choose_pipeline(bundle, media) is None:
                model_type = read_config(bundle, "config.json").get("model_type")
                raise self.refuse(
                    f"it has no pipeline for the {media.kind} input of {model_type!r}", "Choose another target."
                )
        if len(interface.list_cache_shapes(bundle)) > 1:
            remedy = "Apply absorb_latents() if it has latent attention, or else choose another target."
            raise self.refuse("the keys and values of its layers are not all alike", remedy)
        if cause := _find_unsupported_state(bundle):
            raise self.refuse(cause, "Choose another target.")

    def edit(self, editor: BundleEditor, task: Task) -> None:
        interface.prepare_decoder(editor)
        decoder = editor.bundle.decoder
        if media := editor.bundle.text_spec.media:
            pass_token_types_in_embeddings(editor, media)
        if editor.bundle.named(decoder, Role.LOGITS_TO_KEEP):
            editor.require(last_token_logits())
            editor.notes.append("The decoder no longer takes logits_to_keep, and returns the last real token's logits.")
        if _can_share_buffer(editor.bundle):
            with editor.editing(decoder) as draft:
                nodes = Lengths(draft)
                total = nodes.op("Shape", draft.port(Role.MASK), start=1, end=2)
                for role, length in ((Role.PAST, nodes.op("Sub", total, nodes.new)), (Role.PRESENT, total)):
                    for entry in list(find_values(draft, role)):
                        nodes.stop_measuring(entry, length)
            editor.notes.append("The cache's length is read from the mask, so that past and present share a buffer.")

    def with_consumer_cache_layout(self, bundle: Bundle) -> Bundle:
        return interface.with_layout(bundle, CacheLayout.SHARED) if _can_share_buffer(bundle) else bundle

    def write_files(self, bundle: Bundle, task: Task, precisions: Precisions) -> Mapping[str, bytes]:
        generation = read_config(bundle, "generation_config.json")
        given = {name: value for name in _SEARCH_DEFAULTS if (value := generation.get(name)) is not None}
        search = {
            **_SEARCH_DEFAULTS,
            **given,
            **({"num_beams": 1} if interface.list_layers(bundle, StateKind.RECURRENT) else {}),
            "early_stopping": generation.get("early_stopping") is True,
            "max_length": _choose_context_length(bundle),
            "past_present_share_buffer": _can_share_buffer(bundle),
        }
        model = _describe_model(bundle, generation)
        if media := bundle.text_spec.media:
            _add_image_graphs(model, bundle, media)
        files = {"genai_config.json": write_config({"model": model, "search": search})}
        # Its tokenizer fails on a template that is null.
        if (tokenizer_config := read_config(bundle, "tokenizer_config.json")).pop("chat_template", "") is None:
            files["tokenizer_config.json"] = write_config(tokenizer_config)
        return files

    def list_limits(self, bundle: Bundle, task: Task) -> list[str]:
        generation = read_config(bundle, "generation_config.json")
        limits = ["Pad a batch on the right, as genai's own tokenizer does. It does not mask padding on the left."]
        if not bundle.cache.is_attention_only:
            limits = ["Give a batch only prompts of one length. genai pads on the right, which changes the state."]
        if interface.list_layers(bundle, StateKind.RECURRENT):
            limits.append("Leave num_beams at 1. genai does not reorder a recurrent state with its beams.")
        if bundle.cache.is_attention_only and (window := find_attention_window(bundle)):
            limits.append(f"That padding stays in the cache, and takes up room in a window of {window} tokens.")
        if media := bundle.text_spec.media:
            count = "" if takes_several_items(bundle, media) else ", with at most one image"
            limits.append(f"Pass one prompt at a time{count}. Prepare it with transformers' processor, not genai's.")
        if lacking := [name for name in _LACKING_SETTINGS if generation.get(name)]:
            limits.append(f"genai does not apply these settings of generation_config.json: {', '.join(lacking)}.")
        if length := bundle.text_spec.rebuilds_cache_after:
            limits.append(f"The context ends at {length} tokens, where the model would need a new prefill.")
        return limits

    def write_program(self, bundle: Bundle, task: Task) -> str:
        if media := bundle.text_spec.media:
            return _write_multimodal_program(bundle, media)
        has_tokenizer = "tokenizer.json" in bundle.assets
        lines = ["import json", ""] if has_tokenizer and has_chat_template(bundle) else []
        lines += ["import onnxruntime_genai as og", "", 'model = og.Model(".")']
        if not has_tokenizer:
            lines += [f"tokens = {EXAMPLE_IDS}  # the model came with no tokenizer"]
        elif has_chat_template(bundle):
            lines += [
                "tokenizer = og.Tokenizer(model)",
                'messages = [{"role": "user", "content": "What is the capital of France?"}]',
                "prompt = tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True)",
                "tokens = tokenizer.encode(prompt)",
            ]
        else:
            lines += [
                "tokenizer = og.Tokenizer(model)",
                'tokenizer.update_options(add_special_tokens="true")',
                f'tokens = tokenizer.encode("{EXAMPLE_TEXT}")',
            ]
        answer = "generator.get_sequence(0)[len(tokens) :]"
        longest = f"min(len(tokens) + {EXAMPLE_NEW_TOKENS}, {_choose_context_length(bundle)})"
        lines += [
            "params = og.GeneratorParams(model)",
            f"params.set_search_options(max_length={longest}, do_sample=False)",
            "generator = og.Generator(model, params)",
            "generator.append_tokens(tokens)",
            "while not generator.is_done():",
            "    generator.generate_next_token()",
            f"print(tokenizer.decode({answer}))" if has_tokenizer else f"print({answer})",
        ]
        return "\n".join(lines)


def _choose_pipeline(bundle: Bundle, media: MediaSpec) -> str | None:
    """Name the model type under which genai runs these three graphs, if there is one."""
    if media.kind != "image" or not bundle.cache.is_attention_only:
        return None
    if media.position_axes:
        return "qwen2_5_vl" if read_config(bundle, "config.json").get("model_type") in _QWEN_TYPES else None
    # Nothing in this pipeline is particular to Gemma 3. Only its processor is.
    return "gemma3" if media.layout in ("whole", "tiles") and not media.sizes else None


def _add_image_graphs(model: dict[str, Any], bundle: Bundle, media: MediaSpec) -> None:
    """Add the encoder and the embedding graph to the description of a decoder."""
    config, decoder = read_config(bundle, "config.json"), model["decoder"]
    encoder, embedding = bundle.part_with(Role.MEDIA), bundle.part_with(Role.EMBEDDINGS)
    decoder["inputs"]["inputs_embeds"] = decoder["inputs"].pop("input_ids")
    decoder["hidden_size"] = (dims_of(bundle[embedding].graph.outputs[0]) or [None])[-1]
    features = {"image_features": "image_features"}
    model["type"] = _choose_pipeline(bundle, media)
    model["vision"] = {
        "filename": choose_file_name(encoder, bundle),
        "inputs": {name: name for name in (media.values, media.sizes) if name},
        "outputs": features,
    }
    model["embedding"] = {
        "filename": choose_file_name(embedding, bundle),
        "inputs": {"input_ids": "input_ids", **features},
        "outputs": {"inputs_embeds": "inputs_embeds"},
    }
    if media.position_axes:
        model["vision"]["spatial_merge_size"] = media.size_step
        model |= {name: config[name] for name in ("image_token_id", "video_token_id", "vision_start_token_id")}


def _write_multimodal_program(bundle: Bundle, media: MediaSpec) -> str:
    lines = ["import numpy as np", "import onnxruntime_genai as og"]
    if "processor_config.json" not in bundle.assets or not has_chat_template(bundle):
        return "\n".join([lines[1], "", 'print(og.Model(".").type)  # the model came with no processor'])
    lines += [
        "from PIL import Image",
        "from transformers import AutoProcessor",
        "",
        'model, processor = og.Model("."), AutoProcessor.from_pretrained(".")',
        'image = Image.new("RGB", (224, 224))  # a black picture',
        f'content = [{{"type": "image"}}, {{"type": "text", "text": "{EXAMPLE_QUESTION}"}}]',
        'text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)',
        'inputs = processor(text=text, images=[image], return_tensors="np")',
        'tokens = inputs["input_ids"][0]',
        "params = og.GeneratorParams(model)",
        f"params.set_search_options(max_length=len(tokens) + {EXAMPLE_NEW_TOKENS}, do_sample=False)",
        "generator = og.Generator(model, params)",
        "tensors = {",
        *(f'    "{name}": inputs["{name}"]{".astype(bool)" * (name == media.mask)},' for name in media.input_names),
        f'    "num_image_tokens": np.array([(tokens == {media.token_id}).sum()]),',
        "}",
        "for name, array in tensors.items():",
        "    generator.set_model_input(name, array)",
        "generator.append_tokens(tokens)",
        "while not generator.is_done():",
        "    generator.generate_next_token()",
        "print(processor.decode(generator.get_sequence(0)[len(tokens) :], skip_special_tokens=True))",
    ]
    return "\n".join(lines)


def _find_unsupported_state(bundle: Bundle) -> str | None:
    """Say why genai cannot carry the decoder's state. It finds most of it by name, and sizes it by the first layer."""
    kinds = StateKind.KV, StateKind.CONVOLUTION, StateKind.RECURRENT
    attention, convolution, recurrent = (interface.list_layers(bundle, kind) for kind in kinds)
    if unknown := {str(state.entry) for state in bundle.cache.states} - _STATE_NAMES.keys():
        return f"it has a state of the kind {min(unknown)!r}"
    if not attention:
        return "it has no attention layer"
    if recurrent:
        ports = bundle.named(bundle.decoder, Role.PAST)
        inputs = (value for value in bundle[bundle.decoder].graph.inputs if value.name in ports)
        shapes = {(ports[name_of(value)].entry, str(value.shape)) for value in inputs}
        is_alike = len(shapes) == len({entry for entry, _ in shapes})
        return None if is_alike and recurrent == convolution else "the states of its layers are not all alike"
    if sorted([*attention, *convolution]) != list(range(len(attention | convolution))):
        return "its layers do not each have either a KV cache or a convolution"
    return None


def _can_share_buffer(bundle: Bundle) -> bool:
    """Only `GroupQueryAttention` writes in place without being told the past's length."""
    graph, names = bundle[bundle.decoder].graph, bundle.named(bundle.decoder, Role.PAST, Role.PRESENT)
    entries = (value for value in (*graph.inputs, *graph.outputs) if value.name in names)
    readers = {node.op_type for entry in entries for node in entry.consumers()}
    has_mask = bool(bundle.named(bundle.decoder, Role.MASK))
    return has_mask and has_group_query_cache(bundle) and readers <= {GROUP_QUERY, "Shape"}


def _choose_context_length(bundle: Bundle) -> int:
    spec = bundle.text_spec
    limits = spec.declared_positions, spec.rebuilds_cache_after, spec.verified_limits.get("length")
    return min(filter(None, limits), default=get_max_positions(bundle))


def _name_states(bundle: Bundle) -> dict[str, str]:
    """Map genai's word for each kind of array that the decoder has to the end of its name in the graph."""
    entries = {state.entry for state in bundle.cache.states}
    return dict(names for entry, names in _STATE_NAMES.items() if entry in entries)


def _describe_model(bundle: Bundle, generation: Mapping[str, Any]) -> dict[str, Any]:
    decoder, config = bundle.decoder, read_config(bundle, "config.json")
    config = config.get("text_config") or config
    ((kv_heads, head_size),) = interface.list_cache_shapes(bundle)
    assert isinstance(kv_heads, int) and isinstance(head_size, int)
    (logits,) = (v for v in bundle[decoder].graph.outputs if v.name in bundle.named(decoder, *LOGITS))
    vocab_size = (dims_of(logits) or [None])[-1]
    heads = config.get("num_attention_heads") or kv_heads
    end_tokens = list_end_tokens(bundle)
    pad_token = generation.get("pad_token_id")
    layers = range(max(state.layer or 0 for state in bundle.cache.states) + 1)
    attention, names = interface.list_layers(bundle, StateKind.KV), _name_states(bundle)
    # Beside a recurrent state genai finds the convolutions by their names. Without one, it has to be told the layers.
    is_like_lfm2 = "conv" in names and "recurrent" not in names
    layer_types = {"layer_types": ["full_attention" if layer in attention else "conv" for layer in layers]}
    return {
        "type": "lfm2" if is_like_lfm2 else "decoder",
        "vocab_size": vocab_size,
        "context_length": _choose_context_length(bundle),
        "bos_token_id": generation.get("bos_token_id") or 0,
        "eos_token_id": end_tokens,
        "pad_token_id": next(iter(end_tokens), 0) if pad_token is None else pad_token,
        "decoder": {
            "filename": choose_file_name(decoder, bundle),
            "session_options": {"provider_options": []},
            "hidden_size": config.get("hidden_size") or heads * head_size,
            "head_size": head_size,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "num_hidden_layers": len(layers),
            **(layer_types if is_like_lfm2 else {}),
            "inputs": {
                **{_INPUTS[port.role]: name for name, port in bundle.named(decoder, *_INPUTS).items()},
                **{f"past_{kind}_names": f"past_key_values.%d.{name}" for kind, name in names.items()},
            },
            "outputs": {
                "logits": logits.name,
                **{f"present_{kind}_names": f"present.%d.{name}" for kind, name in names.items()},
            },
        },
    }
