"""Write the card's program for a model that generates text: greedy search over its KV cache, in any layout.

It needs only ONNX Runtime, NumPy and the tokenizer. Inputs are found by their roles, and written by their names.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from nbtools.bundle.bundle import Bundle
from nbtools.bundle.roles import Port, Role
from nbtools.bundle.specs import MediaSpec
from nbtools.bundle.state import CacheLayout
from nbtools.bundle.storage.folder_plan import choose_file_name
from nbtools.data.dummy_media import draw_item
from nbtools.graph.port_casts import find_cast_ports
from nbtools.graph.values import dims_of, name_of, required_inputs
from nbtools.runtime.layout import find_prefill_graph, get_capacity, takes_one_token
from nbtools.runtime.role_runner import LOGITS, as_past, is_stacked
from nbtools.targets.card.forward_program import IMPORTS, TOKENIZER, quote
from nbtools.targets.target import (
    EXAMPLE_IDS,
    EXAMPLE_NEW_TOKENS,
    EXAMPLE_TEXT,
    has_plain_tokenizer,
    list_end_tokens,
    read_config,
)

# A prompt may need shortening only in a model with fewer positions than this.
_SHORT_CONTEXT = 64
_DUMMY_LENGTH = 4


def can_write_generation_program(bundle: Bundle) -> bool:
    """Whether every input has a role. A user's own surgery may have added one that has none, or taken the logits."""
    ports = [bundle.ports.get(part, {}).get(name_of(v)) for part in bundle for v in required_inputs(bundle[part].graph)]
    has_logits = any(bundle.named(part, *LOGITS) for part in bundle)
    for part, model in bundle.items():
        # The program converts what it makes for a step, and passes all else on as it is.
        converted = bundle.named(part, Role.TOKENS, Role.MASK, Role.POSITIONS, *LOGITS)
        if any(value.name not in converted for value in find_cast_ports(model)):
            return False
    # Only the model's own class knows an image's positions under multimodal RoPE.
    media = bundle.text_spec.media
    return has_logits and not (media and media.position_axes) and all(port and not is_stacked(port) for port in ports)


def write_generation_program(bundle: Bundle) -> str:
    return "\n".join(_GenerationProgram(bundle).write())


class _GenerationProgram:
    """Writes the program's lines, section by section."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.is_static = bundle.cache.layout == CacheLayout.STATIC
        self.part = bundle.decoder if self.is_static else find_prefill_graph(bundle)
        self.inputs = self._list_inputs(self.part)
        self.rows = bundle.cache.slots or 1
        self.has_cache = any(port.role == Role.PAST for port in self.inputs)
        self.has_buffers = bundle.cache.layout != CacheLayout.DYNAMIC
        self.has_tokenizer = has_plain_tokenizer(bundle)
        self.source = bundle.text_spec.encoder_input
        self.media = bundle.text_spec.media
        self.longest = get_capacity(bundle).longest(bundle.text_spec.declared_positions)

    def write(self) -> list[str]:
        limit = f"len(tokens) + {EXAMPLE_NEW_TOKENS}"
        return [
            *IMPORTS,
            *(TOKENIZER if self.has_tokenizer else [""]),
            f"decoder = ort.InferenceSession({quote(choose_file_name(self.part, self.bundle))})",
            *(self._write_encoding() if self.source else [f"tokens = {self._write_prompt(self.longest)}"]),
            *(self._write_media(self.media) if self.media else []),
            f"max_length = min({limit}, {self.longest})" if self.longest else f"max_length = {limit}",
            *self._write_cache(),
            "",
            *self._write_loop(),
            "print(tokenizer.decode(tokens))" if self.has_tokenizer else "print(tokens)",
        ]

    def _list_inputs(self, part: str) -> dict[Port, ir.Value]:
        return {self.bundle.ports[part][name_of(value)]: value for value in required_inputs(self.bundle[part].graph)}

    def _list_outputs(self, part: str) -> dict[Port, str]:
        ports = self.bundle.ports[part]
        return {ports[name]: name for name in map(name_of, self.bundle[part].graph.outputs) if name in ports}

    def _write_prompt(self, longest: int | None) -> str:
        prompt = f'tokenizer.encode("{EXAMPLE_TEXT}").ids' if self.has_tokenizer else str(EXAMPLE_IDS)
        return f"{prompt}[:{max(1, longest // 2)}]" if longest and longest < _SHORT_CONTEXT else prompt

    def _write_encoding(self) -> list[str]:
        """Define `tokens`, and `context`, which holds the decoder's inputs that stay the same in every step."""
        bundle, part = self.bundle, self.bundle.part_with(Role.ENCODER_INPUT)
        inputs = self._list_inputs(part)
        lines = self._write_source(inputs[Port(Role.ENCODER_INPUT)])
        constants = {Role.ENCODER_INPUT: "source", Role.ENCODER_MASK: "source_mask", Role.SLOT: "np.array([0])"}
        encoded = self._list_outputs(part)
        if part != self.part:
            feeds = {value: constants[port.role] for port, value in inputs.items() if port.role in constants}
            lines += [f"encoder = ort.InferenceSession({quote(choose_file_name(part, bundle))})"]
            lines += [f"feeds = {{{', '.join(f'{quote(value.name)}: {code}' for value, code in feeds.items())}}}"]
            if buffer := next((value for port, value in inputs.items() if port.role == Role.CROSS), None):
                zeros = f"np.zeros(each.shape, {_write_dtype(buffer)})"
                lines += [f"feeds = {{each.name: {zeros} for each in encoder.get_inputs()}} | feeds"]
            lines += ["encoded = dict(zip([each.name for each in encoder.get_outputs()], encoder.run(None, feeds)))"]
        context = {}
        for port, value in self.inputs.items():
            if port.role in constants:
                context[value] = constants[port.role] + (f".repeat({self.rows}, 0)" if self.rows > 1 else "")
            elif port.role == Role.ENCODED:
                context[value] = f"encoded[{quote(encoded[port])}]"
        lines += [f"context = {{{', '.join(f'{quote(value.name)}: {code}' for value, code in context.items())}}}"]
        if cross := {name_of(v): encoded[p] for p, v in self.inputs.items() if p.role == Role.CROSS and p in encoded}:
            lines += ["# The cross-attention cache", *_write_pairs("cross", cross, "encoder")]
            lines += ["context |= {past: encoded[present] for past, present in cross.items()}"]
        settings = read_config(bundle, "config.json") | read_config(bundle, "generation_config.json")
        starts = (settings.get(key) for key in ("decoder_start_token_id", "bos_token_id"))
        start = next((each for each in starts if isinstance(each, int)), 0)
        return [*lines, f"tokens = [{start}]"]

    def _write_source(self, value: ir.Value) -> list[str]:
        assert self.source is not None
        _, *dims = dims_of(value) or [None, None]
        if self.source.kind != "text":
            shape = (1, *(dim if isinstance(dim, int) else _DUMMY_LENGTH for dim in dims))
            comment = f"a dummy input: replace it with your preprocessed {self.source.kind}"
            lines = [f"source = np.zeros({shape}, {_write_dtype(value)})  # {comment}"]
        else:
            length = dims[0] if isinstance(dims[0], int) else None
            lines = [f"source = np.array([{self._write_prompt(length or self.source.longest)}], {_write_dtype(value)})"]
        if self.source.is_masked:
            lines += ["source_mask = np.ones(source.shape[:2], np.int64)"]
        if self.source.kind == "text" and isinstance(dims[0], int):
            padding = f"[(0, 0), (0, {dims[0]} - source.shape[1])]"
            lines += [f"source, source_mask = [np.pad(each, {padding}) for each in (source, source_mask)]"]
        return lines

    def _write_media(self, media: MediaSpec) -> list[str]:
        """Encode a dummy item, put its placeholders before the text, and define `embed` for the steps."""
        encoder, embedding = (self.bundle.part_with(role) for role in (Role.MEDIA, Role.EMBEDDINGS))
        inputs, item = self._list_inputs(encoder), draw_item(media, media.dummy_items[0][:2], np.random.default_rng(0))
        names = {Role.MEDIA: media.values, Role.MEDIA_MASK: media.mask, Role.MEDIA_SIZES: media.sizes}
        lines = [
            f"# A dummy input: replace it with your preprocessed {media.kind}, and the prompt with the processor's."
        ]
        lines += ["media = {"]
        for port, value in inputs.items():
            array = item[str(names[port.role])]
            code = f"np.array({array.tolist()}" if port.role == Role.MEDIA_SIZES else f"np.ones({array.shape}"
            lines += [f"    {quote(value.name)}: {code}, {_write_dtype(value)}),"]
        token_ids, features = (quote(value.name) for value in self._list_inputs(embedding).values())
        return [
            *lines,
            "}",
            f"features = ort.InferenceSession({quote(choose_file_name(encoder, self.bundle))}).run(None, media)[0]",
            f"tokens = [{media.token_id}] * len(features) + tokens",
            f"embedding = ort.InferenceSession({quote(choose_file_name(embedding, self.bundle))})",
            "",
            "",
            "def embed(start, end):",
            f"    feeds = {{{token_ids}: np.array([tokens[start:end]]), {features}: features[start:end]}}",
            "    return embedding.run(None, feeds)[0][0]",
            "",
            "",
        ]

    def _write_cache(self) -> list[str]:
        if not self.has_cache:
            return []
        outputs = {as_past(port): name for port, name in self._list_outputs(self.part).items()}
        pairs = {name_of(value): outputs[port] for port, value in self.inputs.items() if port in outputs}
        length = (self.bundle.cache.max_length or "max_length") if self.has_buffers else 0
        dtype = _write_dtype(next(value for port, value in self.inputs.items() if port.role == Role.PAST))
        is_plain = self.bundle.cache.is_attention_only
        sizes = (
            f"each.shape[1], {length}, each.shape[3]"
            if is_plain
            else "*(n if isinstance(n, int) else 0 for n in each.shape[1:])"
        )
        lines = [
            "",
            f"# The {'KV cache' if is_plain else 'state'}: each input, and the output that updates it",
            *_write_pairs("updates", pairs, "decoder"),
            "cache = {",
            f"    each.name: np.zeros(({self.rows}, {sizes}), {dtype})",
            "    for each in decoder.get_inputs()",
            "    if each.name in updates",
            "}",
        ]
        if not self.has_buffers:
            return lines
        return [
            *lines,
            "# Past and present are bound to one buffer, which the decoder writes in place.",
            "binding = decoder.io_binding()",
            f"binding.bind_output({self._logits})",
            "for past, present in updates.items():",
            "    buffer = ort.OrtValue.ortvalue_from_numpy(cache[past])",
            "    binding.bind_ortvalue_input(past, buffer)",
            "    binding.bind_ortvalue_output(present, buffer)",
        ]

    @property
    def _logits(self) -> str:
        return quote(next(iter(self.bundle.named(self.part, *LOGITS))))

    def _write_loop(self) -> list[str]:
        one_token = takes_one_token(self.bundle, self.part)
        codes = self._write_step_inputs()
        feeds = [(value, codes[port.role]) for port, value in self.inputs.items() if port.role in codes]
        lines = [
            "done = 0  # how many tokens the cache holds",
            "while len(tokens) < max_length:",
            f"    total = {'done + 1' if one_token else 'len(tokens)'}",
            "    feeds = {",
            *(f"        {quote(value.name)}: np.array({code}, {_write_dtype(value)})," for value, code in feeds),
            *(["        **context,"] if self.source else []),
            "    }",
        ]
        if self.has_buffers:
            lines += [
                "    for name, array in feeds.items():",
                "        binding.bind_cpu_input(name, array)",
                f"    binding.bind_output({self._logits})",
                "    decoder.run_with_iobinding(binding)",
                "    logits = binding.get_outputs()[0].numpy()",
            ]
        elif self.has_cache:
            lines += [
                f"    logits, *presents = decoder.run([{self._logits}, *updates.values()], feeds | cache)",
                "    cache = dict(zip(updates, presents))",
            ]
        else:
            lines[0] = "done = 0  # this graph has no KV cache, so every step reads all the tokens"
            lines += [f"    (logits,) = decoder.run([{self._logits}], feeds)"]
        lines += ["    done = total"] if self.has_cache else []
        lines += ["    if done < len(tokens):", "        continue"] if one_token else []
        lines += ["    tokens.append(int(logits[0, -1].argmax()))"]
        return lines + (
            [f"    if tokens[-1] in {ends}:", "        break"] if (ends := list_end_tokens(self.bundle)) else []
        )

    def _write_step_inputs(self) -> dict[Role, str]:
        """Write what each input of a step gets, as a list. Every slot of a static cache runs the same prompt."""
        length = self.bundle.cache.max_length or "max_length"
        rows = f" * {self.rows}" if self.rows > 1 else ""
        return {
            Role.TOKENS: f"[{'embed(done, total)' if self.media else 'tokens[done:total]'}]{rows}",
            Role.TOKEN_TYPES: "[np.arange(total) < len(features)]",
            Role.MASK: f"[np.arange({length}) < total]{rows}" if self.is_static else "[[1] * total]",
            Role.POSITIONS: f"[range(done, total)]{rows}",
            Role.BRANCH: "[done > 0]",
            Role.LOGITS_TO_KEEP: "[1]",
            Role.PAST_LENGTH: "[done]",
            Role.BEAM_WIDTH: "[1]",
            Role.INDIRECTION: f"[[[0] * {length}]]",
            Role.CACHE_POSITIONS: f"[done]{rows}",
        }


def _write_pairs(variable: str, pairs: dict[str, str], session: str) -> list[str]:
    """Map each cache input to an output of `session`: by a rule, unless a step has renamed them."""
    if all(
        name.startswith("present") and past == name.replace("present", "past_key_values")
        for past, name in pairs.items()
    ):
        return [
            f'presents = [each.name for each in {session}.get_outputs() if each.name.startswith("present")]',
            f'{variable} = {{name.replace("present", "past_key_values"): name for name in presents}}',
        ]
    return [f"{variable} = {{", *(f"    {quote(past)}: {quote(name)}," for past, name in pairs.items()), "}"]


def _write_dtype(value: ir.Value) -> str:
    return "bool" if value.dtype == ir.DataType.BOOL else f"np.{(value.dtype or ir.DataType.FLOAT).numpy()}"
