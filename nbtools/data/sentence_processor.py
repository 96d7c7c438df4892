"""Tokenize texts exactly as sentence-transformers' `encode` does, without needing that library."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
import transformers

from nbtools.base.errors import Error, explain_errors, unknown_name_error

SENTENCE_CONFIG = "config_sentence_transformers.json"
PROMPT_LENGTH = "prompt_length"
SIZE_OPTIONS = ("padding", "truncation", "max_length")
TOKENIZER_SETTINGS = ("model_max_length", "padding_side", "truncation_side")


class SentenceProcessor:
    """The model's tokenizer, with the prompts, the chat template and the length limit that `encode` applies.

    Any other attribute is the tokenizer's. `.tokenizer` is the tokenizer alone.
    """

    def __init__(self, processor: Any, config: Mapping[str, Any]) -> None:
        self._processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.prompts: dict[str, str] = dict(config.get("prompts") or {})
        self.default_prompt_name: str | None = config.get("default_prompt_name")
        self._settings: Mapping[str, Any] = config.get("tokenization") or {}
        # A tokenizer does not save what was assigned to it after it was built.
        for name in TOKENIZER_SETTINGS:
            setattr(self.tokenizer, name, self._settings.get(name, getattr(self.tokenizer, name)))
        if self._settings.get("do_lower_case") and self.tokenizer.is_fast:
            backend = self.tokenizer.backend_tokenizer
            later = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Lowercase(), *later])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._processor, name)

    def __len__(self) -> int:
        return len(self.tokenizer)

    def __repr__(self) -> str:
        return f"SentenceProcessor({type(self._processor).__name__}, prompts={self.prompts})"

    def __call__(
        self, text: Any = None, *args: Any, prompt: str | None = None, prompt_name: str | None = None, **options: Any
    ) -> Any:
        """Tokenize `text`. `prompt` and `prompt_name` are those of `encode`, and `options` go to the tokenizer."""
        texts = [text] if isinstance(text, str) else [] if text is None else list(text)
        if args or "images" in options or not texts or not all(isinstance(each, str) for each in texts):
            if self.resolve_prompt(prompt, prompt_name) and texts:
                raise Error("A prompt is applied to a text or a list of texts alone. Pass only those, or prompt=''.")
            return self._processor(*args, **options) if text is None else self._delegate(text, args, options)
        if prompt is None and prompt_name is None:
            self._warn_of_double_prompt(texts)
        prompt = self.resolve_prompt(prompt, prompt_name)
        tensor_type = options.pop("return_tensors", None)
        with explain_errors("The texts cannot be tokenized", "Check the arguments against those of the tokenizer."):
            encoded = self._tokenize(texts, prompt, options)
            if isinstance(text, str) and tensor_type is None:
                encoded = {name: rows[0] for name, rows in encoded.items()}
            encoding = transformers.BatchEncoding(encoded, tensor_type=tensor_type)
        if prompt and not self._settings.get("include_prompt", True) and not self._settings.get("message_format"):
            encoding[PROMPT_LENGTH] = self._count_tokens(prompt)
        return encoding

    def resolve_prompt(self, prompt: str | None, prompt_name: str | None) -> str:
        """Return the text to put before each input: `prompt`, else the named prompt, else the default one."""
        if not isinstance(prompt, str | None):
            raise Error(f"prompt must be text, not {prompt!r:.40}. Give one for all the texts.")
        if prompt is not None:
            return prompt
        if prompt_name is None:
            return self.prompts.get(self.default_prompt_name or "") or ""
        if not isinstance(prompt_name, str) or prompt_name not in self.prompts:
            raise unknown_name_error("prompt_name", prompt_name, self.prompts)
        return self.prompts[prompt_name] or ""

    def _delegate(self, text: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return self._processor(text, *args, **options) if args else self._processor(text=text, **options)

    def _warn_of_double_prompt(self, texts: Sequence[str]) -> None:
        known = tuple(each for each in self.prompts.values() if each)
        if self.resolve_prompt(None, None) and any(text.startswith(known) for text in texts):
            warnings.warn(
                "A text starts with one of the model's prompts, and gets the default prompt before that, as in "
                "encode(). If you have added the prompts yourself, pass prompt=''.",
                stacklevel=3,
            )

    def _tokenize(self, texts: Sequence[str], prompt: str, given: Mapping[str, Any]) -> dict[str, Any]:
        options = {"padding": True, "truncation": "longest_first", **self._settings.get("text_kwargs", {}), **given}
        if not self._settings.get("message_format"):
            return dict(self.tokenizer([prompt + text for text in texts], **options))
        encoded = self._apply_chat_template(texts, prompt, options)
        if options["truncation"] and self._settings.get("restore_suffix", True):
            self._restore_suffix(encoded, prompt, options.get("max_length") or self.tokenizer.model_max_length)
        return encoded

    def _apply_chat_template(self, texts: Sequence[str], prompt: str, options: Mapping[str, Any]) -> dict[str, Any]:
        def write_message(role: str, text: str) -> dict[str, Any]:
            is_flat = self._settings["message_format"] == "flat"
            return {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]}

        system = [write_message("system", prompt)] if prompt else []
        encoded = self.tokenizer.apply_chat_template(
            [[*system, write_message("user", text)] for text in texts],
            return_dict=True,
            tokenizer_kwargs={name: each for name, each in options.items() if name not in SIZE_OPTIONS},
            **{name: each for name, each in options.items() if name in SIZE_OPTIONS},
            **self._settings.get("chat_template_kwargs", {}),
        )
        return dict(encoded)

    def _restore_suffix(self, encoded: dict[str, Any], prompt: str, limit: int) -> None:
        """Give truncated rows the chat template's ending again, since last-token pooling reads that position."""
        first, second = self._apply_chat_template(["a", "b c"], prompt, {})["input_ids"]
        suffix_length = next((at for at in range(1, len(first) + 1) if first[-at] != second[-at]), 1) - 1
        for row, mask in zip(encoded["input_ids"], encoded["attention_mask"], strict=True):
            if count := min(suffix_length, limit) * (sum(mask) >= limit):
                row[-count:] = first[-count:]

    def _count_tokens(self, prompt: str) -> int:
        """Count the prompt's tokens, without the closing special token, which comes only after the whole text."""
        (ids,) = self._tokenize([prompt], "", {})["input_ids"]
        return len(ids) - (ids[-1] in self.tokenizer.all_special_ids)
