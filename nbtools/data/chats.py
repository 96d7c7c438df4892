"""Chats whose messages hold images or audio, and what a multimodal processor makes of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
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


def has_media(inputs: Any, processor: Any) -> bool:
    """Tell whether `inputs` are chats for the processor: it has their template, or they hold more than text."""
    chats = inputs if is_batch(inputs) else [inputs]
    if not all(isinstance(chat, list | tuple) and chat and isinstance(chat[0], Mapping) for chat in chats):
        return False
    has_parts = any(
        isinstance(each, Mapping) and not isinstance(each.get("content"), str) for chat in chats for each in chat
    )
    return has_parts or (hasattr(processor, "tokenizer") and bool(getattr(processor, "chat_template", None)))


def build_chats(prompts: Any, media: Any, kind: str) -> list[Chat]:
    """Make a user's message of each text in `prompts`, after its images or recordings."""

    def build_chat(text: Any, own: Any) -> Chat:
        if not isinstance(text, str):
            raise Error(f"The {kind} goes with a text as the prompt. In a chat, put it into the message's content.")
        is_list = isinstance(own, list | tuple) and (not own or is_batch(own))
        parts = [{"type": kind, kind: each} for each in (own if is_list else [own]) if each is not None]
        return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]

    if not is_batch(prompts):
        return [build_chat(prompts, media)]
    if not isinstance(media, list | tuple) or len(media) != len(prompts):
        raise Error(f"There are {len(prompts)} prompts. Give a list with the {kind} of each, or its list of them.")
    return list(map(build_chat, prompts, media))


def process_chats(inputs: Any, processor: Any, kind: str) -> dict[str, Any]:
    """Apply the processor's chat template, and return the model's inputs, padded on the left."""
    if not hasattr(processor, "tokenizer"):
        raise Error(f"This model came with no {kind} processor. Pass its tensors, or export it with processor=.")
    advice = "Call s.processor(text=..., ...) yourself, and pass what it makes."
    with explain_errors("The chat cannot be prepared", advice):
        chats = [
            [{**message, "content": _load_content(message["content"], processor, kind)} for message in chat]
            for chat in (inputs if is_batch(inputs) else [inputs])
        ]
        # Audio is padded to the extractor's own length, which `padding=` for all modalities would override.
        padding = {"text_kwargs": {"padding": True, "padding_side": "left"}}
        made = processor.apply_chat_template(
            chats,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=padding,
        )
    return dict(made)


def _load_content(content: Any, processor: Any, kind: str) -> list[Mapping[str, Any]]:
    """Load each file or array as everywhere else, so that a rotated photo or a stereo recording comes out right."""
    parts: list[Mapping[str, Any]] = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if part["type"] == "text":
            parts.append(part)
            continue
        if part["type"] not in (kind, f"{kind}_url"):
            raise Error(f"A message holds a part of type {part['type']!r}, and this export takes only text and {kind}.")
        key = next((key for key in (kind, "path", "url", f"{kind}_url", "base64") if part.get(key) is not None), None)
        if key is None:
            raise Error(
                f"A message's {kind} is missing. Write {{'type': {kind!r}, {kind!r}: ...}} with a path or data."
            )
        source = part[key]
        if key in (f"{kind}_url", "base64") or (isinstance(source, str) and source.startswith(_URL_STARTS)):
            parts.append(part)
        elif kind == "image":
            parts += [{"type": kind, kind: image} for image in load_images(source)]
        else:
            rate = processor.feature_extractor.sampling_rate
            recordings = load_recordings(source, None, rate)
            refuse_truncation(max(map(len, recordings)), processor.feature_extractor)
            parts += [{"type": kind, kind: samples} for samples in recordings]
    return parts
