"""The tokens that Whisper's decoder starts from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbtools.base.errors import Error, unknown
from nbtools.surgery.single_file.languages import CODES

DETECT = -1
"""In the decoder's prompt, the place of the language that the model is to detect."""

FEATURES_COMMENT = "up to 30 s; from the processor, with truncation=False"
"""For the code that runs a saved file. Longer audio is then an error, where the processor would cut it in silence."""


def default_prompt(start: int, config: Mapping[str, Any]) -> list[int]:
    """`config` is the generation config, with the user's language and task."""
    language, task = config.get("language"), config.get("task")
    prompt: list[int | None] = [start]
    if language is None and task is None:
        prompt += [token for _, token in config.get("forced_decoder_ids") or []]
    elif not config.get("is_multilingual", True) or not config.get("lang_to_id"):
        raise Error("This Whisper has no language or task to choose. Leave out language= and task=.")
    if config.get("lang_to_id") and prompt[1:2] in ([], [None]):
        prompt[1:2] = [DETECT if language is None else _language_token(language, config["lang_to_id"])]
    if task is not None or language is not None:
        tasks, task = config.get("task_to_id", {}), "transcribe" if task is None else task
        if not isinstance(task, str) or task not in tasks:
            raise unknown("task", task, tasks)
        prompt.append(tasks[task])
    if prompt[-1] != (untimed := config.get("no_timestamps_token_id")):
        prompt.append(untimed)
    return [token for token in prompt if token is not None]


def _language_token(language: Any, tokens: Mapping[str, int]) -> int:
    if not isinstance(language, str):
        raise Error("A file has one default language. Give others to generate(), or in its decoder_input_ids.")
    name = language.lower()
    if (token := tokens.get(name, tokens.get(f"<|{CODES.get(name, name)}|>"))) is None:
        raise unknown("language", language, [each[2:-2] for each in tokens])
    return token
