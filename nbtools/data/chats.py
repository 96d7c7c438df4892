"""Chats whose messages hold images or audio, and what a multimodal processor makes of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbtools.base.errors import Error, explain_errors
from nbtools.data.audio import load_recordings
from nbtools.data.images import load_images
from nbtools.data.processors import refuse_truncation
from nbtools.data.text import is_batch

Chat = Sequence[Mapping[str, Any]]

MEDIA_KEYWORDS = {"image": "images", "audio": "audio"}
"""The keyword under which a prompt's files are passed, as to a processor."""
_URL_STARTS = ("http://", "https://", "data:")
_ADVICE = "Call s.processor(text=..., ...) yourself, and pass what it makes."
# Audio is padded to the extractor's own length, which `padding=` for all modalities would override.
_PADDING = {"padding": True, "padding_side": "left"}


def has_media(inputs: Any, processor: Any) -> bool:
    """Tell whether `inputs` hold a chat for the processor: it has the template, or a message is more than a text."""
    chats = [each for each in (inputs if is_batch(inputs) else [inputs]) if _is_chat(each)]
    has_parts = any(not isinstance(message.get("content"), str) for chat in chats for message in chat)
    return has_parts or bool(chats and hasattr(processor, "tokenizer") and getattr(processor, "chat_template", None))


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and all(isinstance(each, Mapping) for each in prompt)


def process_prompts(prompts: Any, media: Any, processor: Any, kind: str, rate: Any = None) -> dict[str, Any]:
    """Return the model's inputs, padded on the left, for chats, or for texts with their `media`.

    `rate` is the sampling rate of recordings that do not state their own.
    """
    if not hasattr(processor, "tokenizer"):
        raise Error(f"This model came with no {kind} processor. Pass its tensors, or export it with processor=.")
    rows, items = _pair_up(prompts, media, kind)
    markers = [str(each) for name in (f"{kind}_token", "boi_token") if (each := getattr(processor, name, None))]
    with explain_errors("The prompts cannot be prepared", _ADVICE):
        # A text with placeholders has been through the chat template already, or is for a model that has none.
        if any(isinstance(row, str) and marker in row for row in rows for marker in markers):
            loaded = [[each for item in own for each in _load(item, processor, kind, rate)] for own in items]
            given = {"images": loaded} if kind == "image" else {"audio": [each for own in loaded for each in own]}
            return dict(processor(text=rows, **given, return_tensors="pt", text_kwargs=dict(_PADDING)))
        if media is None and not all(map(_is_chat, rows)):
            raise Error("The prompts mix chats with something else. Write each as a chat, or pass them apart.")
        chats = [_load_chat(row, own, processor, kind, rate) for row, own in zip(rows, items, strict=True)]
        options = {"return_dict": True, "return_tensors": "pt", "processor_kwargs": {"text_kwargs": dict(_PADDING)}}
        return dict(processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=True, **options))


def _pair_up(prompts: Any, media: Any, kind: str) -> tuple[list[Any], list[list[Any]]]:
    """Return the prompts as a list, and for each the list of its images or recordings."""

    def as_list(own: Any) -> list[Any]:
        is_list = isinstance(own, list | tuple) and (not own or is_batch(own))
        return [each for each in (own if is_list else [own]) if each is not None]

    if not is_batch(prompts):
        return [prompts], [as_list(media)]
    if media is not None and (not isinstance(media, list | tuple) or len(media) != len(prompts)):
        raise Error(f"There are {len(prompts)} prompts. Give a list with the {kind} of each, or its list of them.")
    return list(prompts), list(map(as_list, [None] * len(prompts) if media is None else media))


def _load_chat(prompt: Any, items: list[Any], processor: Any, kind: str, rate: Any) -> Chat:
    """Load a chat's files. `items` fill its empty parts in order, or go before a plain text."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": [*[{"type": kind}] * len(items), {"type": "text", "text": prompt}]}]
    if not _is_chat(prompt):
        raise Error(f"The {kind} goes with a text or a chat as the prompt. Pass that first.")
    unused = iter(items)
    chat = [{**each, "content": list(_load_parts(each["content"], unused, processor, kind, rate))} for each in prompt]
    if list(unused):
        raise Error(f"The chat has no place for each {kind}. Add {{'type': {kind!r}}} to a message's content for each.")
    return chat


def _load_parts(content: Any, unused: Iterator[Any], processor: Any, kind: str, rate: Any) -> Iterator[Any]:
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if part["type"] == "text":
            yield part
            continue
        if part["type"] not in (kind, f"{kind}_url"):
            raise Error(f"A message holds a part of type {part['type']!r}, and this export takes only text and {kind}.")
        if "base64" in part:
            yield part
            continue
        sources = (part[key] for key in (kind, "path", "url", f"{kind}_url") if part.get(key) is not None)
        if (source := next(sources, None)) is None and (source := next(unused, None)) is None:
            raise Error(f"A message's {kind} is missing. Give its path or data under the key {kind!r}.")
        source = source.get("url", source) if isinstance(source, Mapping) else source
        for each in _load(source, processor, kind, part.get("sampling_rate", rate)):
            yield {"type": kind, kind: each}


def _load(source: Any, processor: Any, kind: str, rate: Any) -> Sequence[Any]:
    """Load a file or an array as everywhere else, so that a rotated photo or a stereo recording comes out right."""
    if isinstance(source, str) and source.startswith(_URL_STARTS):
        return [source]
    if kind == "image":
        return load_images(source)
    recordings = load_recordings(source, rate, processor.feature_extractor.sampling_rate)
    refuse_truncation(max(map(len, recordings)), processor.feature_extractor)
    return recordings
