"""transformers.js, in Node.js and in browsers."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import PurePosixPath
from typing import Any

import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Entry, Role
from nbtools.bundle.specs import MediaSpec
from nbtools.bundle.storage.folder_plan import Precisions, choose_file_name, name_data_file
from nbtools.graph.values import is_large, name_of
from nbtools.graph.weights import stored_tensors
from nbtools.surgery.draft import Draft
from nbtools.surgery.kv_cache.common import find_values
from nbtools.surgery.perform import BundleEditor
from nbtools.targets import interface
from nbtools.targets.media import (
    EXAMPLE_QUESTION,
    check_media_graphs,
    make_features_optional,
    pass_token_types_in_embeddings,
    takes_several_items,
)
from nbtools.targets.merged_decoder import use_merged_decoder
from nbtools.targets.target import (
    EXAMPLE_IDS,
    EXAMPLE_NEW_TOKENS,
    EXAMPLE_TEXT,
    Target,
    has_chat_template,
    read_config,
    write_config,
)
from nbtools.tasks.task import Task

_SUFFIXES = {"fp32": "", "fp16": "_fp16", "q8": "_quantized", "q4": "_q4", "q4f16": "_q4f16"}

# The model types for which transformers.js 4.3 keeps a plain KV cache. The tests compare these with its source.
CAUSAL_TYPES = frozenset(
    """afmoe apertus arcee bloom codegen cohere cohere2 deepseek_v3 ernie4_5 falcon gemma gemma2 gemma3_text glm
    glm_moe_dsa gpt2 gpt_bigcode gpt_neo gpt_neox gpt_oss gptj granite helium hunyuan_v1_dense llama llama4_text
    ministral ministral3 mistral mistral4 modernbert-decoder mpt nanochat olmo olmo2 olmo3 opt phi phi3 qwen2 qwen2_moe
    qwen3 qwen3_moe smollm3 solar_open stablelm starcoder2 vaultgemma youtu""".split()  # noqa: SIM905
)
# The hybrids that it knows, each with its word for their recurrent state.
HYBRID_TYPES = {
    **dict.fromkeys(("lfm2", "lfm2_moe"), ""),
    **dict.fromkeys(("falcon_h1", "granitemoehybrid", "nemotron_h"), "ssm"),
    **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_text"), "recurrent"),
}
# The decoders that read images or audio, each with the names that it has for inputs of their encoder.
MULTIMODAL_TYPES: dict[str, dict[Role, str]] = {
    **{name: {} for name in ("gemma3", "idefics3", "llava", "qwen2_5_vl", "qwen3_5", "smolvlm")},
    "qwen2_vl": {Role.MEDIA_SIZES: "grid_thw"},
    "voxtral": {Role.MEDIA: "audio_values"},
}
SEQ2SEQ_TYPES = frozenset(
    ("bart", "blenderbot", "blenderbot-small", "longt5", "m2m_100", "marian", "mbart", "mt5", "t5", "whisper")
)

_MULTIMODAL_FILES = {"embedding": "embed_tokens", "decoder": "decoder_model_merged"}
_ITEMS = {"image": "image", "audio": "recording"}
_OLDER_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}

# What its tokenizers and processors give.
_FED_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "pixel_values", "input_values", "input_features"}
_EXAMPLES = {
    "text": f'"{EXAMPLE_TEXT}"',
    "audio": "new Float32Array(16000) /* a second of silence, at 16 kHz */",
    "image": "new RawImage(new Uint8ClampedArray(224 * 224 * 3), 224, 224, 3) /* a black picture */",
}
_PIPELINES = ("text-classification", "token-classification", "image-classification", "audio-classification")
_IMPORT = 'import {{ {} }} from "@huggingface/transformers";'
_LOCATION = """
// A model is named by its folder, or by its id on the hub.
const folder = process.cwd();"""


class TransformersJs(Target):
    """It takes the text generators that it knows, and models of one pass with the usual inputs."""

    name = "transformers.js"
    library = "transformers.js"
    language = "js"
    downloads_by_name = True
    own_runtime = (1, 30)

    def check(self, bundle: Bundle, task: Task) -> None:
        if task.generates_text:
            config = read_config(bundle, "config.json")
            if config.get("multi_query"):
                raise self.refuse("with multi_query, it expects keys and values in one array", "Choose another target.")
            if (model_type := config.get("model_type")) not in _list_model_types(bundle, task):
                raise self.refuse(f"it cannot generate with the model type {model_type!r}", "Choose another target.")
            interface.check_text_graphs(self, bundle)
            check_media_graphs(self, bundle)
        elif task.is_single_pass and "config.json" in bundle.assets:
            interface.check_forward_graph(self, bundle)
            if unknown := sorted(bundle.forward_spec.inputs.keys() - _FED_INPUTS):
                raise self.refuse(f"it does not feed the input {unknown[0]!r}", "Choose another target.")
        else:
            cause = "it takes only a transformers model that generates text or runs one pass"
            raise self.refuse(cause, "Save it for the default target.")
        if "tokenizer_config.json" in bundle.assets and "tokenizer.json" not in bundle.assets:
            raise self.refuse("its tokenizer cannot be saved as a tokenizer.json", "Choose another target.")

    def edit(self, editor: BundleEditor, task: Task) -> None:
        if not task.generates_text:
            interface.restore_exported_names(editor)
            return
        interface.prepare_decoder(editor)
        if "logits_to_keep" in editor.bundle.named(editor.bundle.decoder, Role.LOGITS_TO_KEEP):
            with editor.editing(editor.bundle.decoder) as draft:
                _take_num_logits_to_keep(draft)
            editor.notes.append("logits_to_keep has become the scalar num_logits_to_keep.")
        if not editor.bundle.cache.is_attention_only:
            _edit_hybrid(editor)
        if media := editor.bundle.text_spec.media:
            _edit_multimodal(editor, media)
        if task.has_encoder:
            use_merged_decoder(editor)

    def name_precision(self, bundle: Bundle) -> str:
        nodes = [node for model in bundle.values() for node in model.graph.all_nodes()]
        weights = {tensor.dtype for model in bundle.values() for _, tensor in stored_tensors(model) if is_large(tensor)}
        bits = [node.attributes.get_int("bits", 4) for node in nodes if node.op_type == "MatMulNBits"]
        is_half = ir.DataType.FLOAT16 in weights
        if min(bits, default=8) < 8:
            return "q4f16" if is_half else "q4"
        if bits or any(node.op_type in ("MatMulInteger", "DynamicQuantizeLinear") for node in nodes):
            return "q8"
        return "fp16" if is_half else "fp32"

    def name_graph_file(self, part: str, bundle: Bundle) -> str:
        stem = choose_file_name(part, bundle).removesuffix(".onnx")
        if any(bundle.named(each, Role.MEDIA) for each in bundle):
            stem = _MULTIMODAL_FILES.get(part, part)
        return f"onnx/{stem}{_SUFFIXES[self.name_precision(bundle)]}.onnx"

    def write_files(self, bundle: Bundle, task: Task, precisions: Precisions) -> Mapping[str, bytes]:
        config = read_config(bundle, "config.json")
        graphs = (file for each in precisions.values() for file in each.graphs if name_data_file(file) in each.data)
        # Without a `dtype`, Node.js looks for fp32 and a browser for q8, whichever of them the folder has.
        config["transformers.js_config"] = {
            "dtype": next(iter(precisions)),
            "use_external_data_format": {PurePosixPath(file).name: True for file in graphs},
        }
        if HYBRID_TYPES.get(config.get("model_type", "")) == "ssm":
            _use_older_layer_types(config)
        # It counts this model's layers where transformers 4 kept that number.
        if config.get("model_type") == "qwen2_vl" and "text_config" in config:
            config["num_hidden_layers"] = config["text_config"]["num_hidden_layers"]
        files = {"config.json": write_config(config)}
        if "tokenizer_config.json" in bundle.assets:
            files["tokenizer_config.json"] = write_config(_complete_tokenizer_config(bundle, task))
        return files | _split_processor_config(bundle)

    def list_limits(self, bundle: Bundle, task: Task) -> list[str]:
        if not task.generates_text:
            return []
        search = "transformers.js has greedy search and sampling. Its beams are not those of transformers."
        limits = [search, *interface.list_cache_rebuild_limit(bundle)]
        if media := bundle.text_spec.media:
            count = "" if takes_several_items(bundle, media) else f", with at most one {_ITEMS[media.kind]}"
            limits.append(f"Pass one prompt at a time{count}. Its processors round otherwise than transformers'.")
        return limits

    def write_program(self, bundle: Bundle, task: Task) -> str:
        options = f'{{ dtype: "{self.name_precision(bundle)}" }}'
        kind = task.input_kind or "text"
        has_processor = bool(
            bundle.assets.keys() & {"tokenizer.json", "preprocessor_config.json", "processor_config.json"}
        )
        if task.generates_text and (media := bundle.text_spec.media):
            return _write_multimodal_program(bundle, media, options)
        has_two_kinds = task.is_single_pass and {"input_ids", "pixel_values"} <= bundle.forward_spec.inputs.keys()
        if not has_processor or has_two_kinds:
            return _write_bare_program(task, options)
        example, names = _EXAMPLES[kind], ["RawImage"] if kind == "image" else []
        if task.generates_text:
            pipeline = "text2text-generation" if task.has_encoder else "text-generation"
            pipeline = "automatic-speech-recognition" if kind == "audio" else pipeline
            if not task.has_encoder and has_chat_template(bundle):
                example = '[{ role: "user", content: "What is the capital of France?" }]'
            example += f", {{ max_new_tokens: {EXAMPLE_NEW_TOKENS}, do_sample: false }}"
        elif (pipeline := str(bundle.origin.task)) not in _PIPELINES:
            processor = "AutoTokenizer" if kind == "text" else "AutoProcessor"
            lines = [
                _IMPORT.format(", ".join(["AutoModel", processor, *names])),
                _LOCATION,
                f"const model = await AutoModel.from_pretrained(folder, {options});",
                f"const processor = await {processor}.from_pretrained(folder);",
                f"console.log(await model(await processor({example})));",
            ]
            return "\n".join(lines)
        lines = [
            _IMPORT.format(", ".join(["pipeline", *names])),
            _LOCATION,
            f'const run = await pipeline("{pipeline}", folder, {options});',
            f"console.log(JSON.stringify(await run({example})));",
        ]
        return "\n".join(lines)


def _list_model_types(bundle: Bundle, task: Task) -> Collection[str]:
    """List the model types with which it can generate from graphs like these."""
    if task.has_encoder:
        return SEQ2SEQ_TYPES
    if bundle.text_spec.media:
        return MULTIMODAL_TYPES.keys() & (MULTIMODAL_TYPES if bundle.cache.is_attention_only else HYBRID_TYPES)
    return CAUSAL_TYPES if bundle.cache.is_attention_only else HYBRID_TYPES.keys() - MULTIMODAL_TYPES


def _write_multimodal_program(bundle: Bundle, media: MediaSpec, options: str) -> str:
    model_class = "AutoModelForImageTextToText" if media.kind == "image" else "AutoModelForAudioTextToText"
    load = f"const model = await {model_class}.from_pretrained(folder, {options});"
    if media.kind != "image" or "processor_config.json" not in bundle.assets or not has_chat_template(bundle):
        return "\n".join([_IMPORT.format(model_class), _LOCATION, load, "console.log(model.sessions);"])
    lines = [
        _IMPORT.format(f"{model_class}, AutoProcessor, RawImage"),
        _LOCATION,
        load,
        "const processor = await AutoProcessor.from_pretrained(folder);",
        f"const image = {_EXAMPLES['image']};",
        f'const content = [{{ type: "image" }}, {{ type: "text", text: "{EXAMPLE_QUESTION}" }}];',
        'const text = processor.apply_chat_template([{ role: "user", content }], { add_generation_prompt: true });',
        "const inputs = await processor(text, [image]);",
        f"const all = await model.generate({{ ...inputs, max_new_tokens: {EXAMPLE_NEW_TOKENS}, do_sample: false }});",
        "const answer = all.slice(null, [inputs.input_ids.dims[1], null]);",
        "console.log(processor.batch_decode(answer, { skip_special_tokens: true }));",
    ]
    return "\n".join(lines)


def _write_bare_program(task: Task, options: str) -> str:
    """Write the program for a model that came with no processor, or that reads both text and images."""
    if not task.generates_text or task.input_kind != "text":
        load = f"const model = await AutoModel.from_pretrained(folder, {options});"
        return "\n".join([_IMPORT.format("AutoModel"), _LOCATION, load, "console.log(model.sessions);"])
    model_class = "AutoModelForSeq2SeqLM" if task.has_encoder else "AutoModelForCausalLM"
    lines = [
        _IMPORT.format(f"{model_class}, Tensor, ones_like"),
        _LOCATION,
        f"const model = await {model_class}.from_pretrained(folder, {options});",
        f'const input_ids = new Tensor("int64", {EXAMPLE_IDS}.map(BigInt), [1, {len(EXAMPLE_IDS)}]);',
        f"const inputs = {{ input_ids, attention_mask: ones_like(input_ids), max_new_tokens: {EXAMPLE_NEW_TOKENS} }};",
        "console.log((await model.generate(inputs)).tolist());",
    ]
    return "\n".join(lines)


def _edit_multimodal(editor: BundleEditor, media: MediaSpec) -> None:
    pass_token_types_in_embeddings(editor, media)
    make_features_optional(editor, media)
    for role, name in MULTIMODAL_TYPES[read_config(editor.bundle, "config.json")["model_type"]].items():
        with editor.editing(editor.bundle.part_with(role)) as draft:
            (value,) = find_values(draft, role)
            editor.notes.append(f"The encoder's {value.name} is called {name}.")
            value.name = name


def _edit_hybrid(editor: BundleEditor) -> None:
    model_type = read_config(editor.bundle, "config.json")["model_type"]
    with editor.editing(editor.bundle.decoder) as draft:
        _rename_states(draft, HYBRID_TYPES[model_type])
        editor.notes.append("The convolution and recurrent states have its names, such as past_conv.0.")
        # It would feed three rows of positions, which it computes from the config of a vision tower.
        if model_type == "qwen3_5_text":
            interface.count_positions_from_mask(draft)
            editor.notes.append("The decoder counts its positions from the mask.")


def _rename_states(draft: Draft, recurrent: str) -> None:
    words: dict[Entry | None, str] = {"convolution": "conv", "recurrent": recurrent}
    for role, prefix in ((Role.PAST, "past"), (Role.PRESENT, "present")):
        for value in list(find_values(draft, role)):
            if (port := draft.ports[name_of(value)]).entry in words:
                value.name = f"{prefix}_{words[port.entry]}.{port.layer}"


def _use_older_layer_types(config: dict[str, Any]) -> None:
    """It knows a Mamba hybrid's layers only by the names that transformers once had for them, and still reads."""
    for key in config.keys() & {"layer_types", "layers_block_type"}:
        config[key] = config[key] and [_OLDER_LAYER_TYPES.get(each, each) for each in config[key]]


def _take_num_logits_to_keep(draft: Draft) -> None:
    count = draft.port(Role.LOGITS_TO_KEEP)
    assert count is not None
    for negation in list(count.consumers()):
        # The product also gives the scalar the one axis that `Slice` wants.
        draft.replace(negation.outputs[0], draft.builder.op("Mul", count, [-1], at=negation))
    # In a folder of the first release it has a default.
    draft.graph.initializers.pop(name_of(count), None)
    count.const_value = None
    count.name, count.shape = "num_logits_to_keep", ir.Shape([])


def _complete_tokenizer_config(bundle: Bundle, task: Task) -> dict[str, Any]:
    """Add what transformers 5 keeps elsewhere, or no longer writes."""
    config = read_config(bundle, "tokenizer_config.json")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if "chat_template.jinja" in bundle.assets:
        config["chat_template"] = bundle.assets["chat_template.jinja"].decode()
    tokenizer = task.configs.tokenizer
    if task.generates_text and not task.has_encoder and tokenizer is not None:
        # Its text-generation pipeline adds no special token to a prompt unless one of these keys is set.
        plain, full = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
        if plain != full:
            config |= {"add_bos_token": full[0] != plain[0], "add_eos_token": full[-1] != plain[-1]}
    return config


def _split_processor_config(bundle: Bundle) -> dict[str, bytes]:
    """transformers 5 nests a processor's feature extractor in `processor_config.json`, where it is not looked for."""
    nested = read_config(bundle, "processor_config.json")
    inner = nested.get("feature_extractor") or nested.get("image_processor")
    if "preprocessor_config.json" in bundle.assets or not isinstance(inner, dict):
        return {}
    return {"preprocessor_config.json": write_config({**inner, "processor_class": nested.get("processor_class")})}
