"""The tokens that Whisper's decoder starts from, built without importing transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbtools.base.errors import Error, unknown_name_error
from nbtools.surgery.in_graph.hooks import PLACEHOLDER

_LANGUAGES = """
af afrikaans, sq albanian, am amharic, ar arabic, hy armenian, as assamese, az azerbaijani, ba bashkir, eu basque,
be belarusian, bn bengali, bs bosnian, br breton, bg bulgarian, my burmese, yue cantonese, es castilian, ca catalan,
zh chinese, hr croatian, cs czech, da danish, nl dutch, en english, et estonian, fo faroese, fi finnish, nl flemish,
fr french, gl galician, ka georgian, de german, el greek, gu gujarati, ht haitian, ht haitian creole, ha hausa,
haw hawaiian, he hebrew, hi hindi, hu hungarian, is icelandic, id indonesian, it italian, ja japanese, jw javanese,
kn kannada, kk kazakh, km khmer, ko korean, lo lao, la latin, lv latvian, lb letzeburgesch, ln lingala, lt lithuanian,
lb luxembourgish, mk macedonian, mg malagasy, ms malay, ml malayalam, mt maltese, zh mandarin, mi maori, mr marathi,
ro moldavian, ro moldovan, mn mongolian, my myanmar, ne nepali, no norwegian, nn nynorsk, oc occitan, pa panjabi,
ps pashto, fa persian, pl polish, pt portuguese, pa punjabi, ps pushto, ro romanian, ru russian, sa sanskrit,
sr serbian, sn shona, sd sindhi, si sinhala, si sinhalese, sk slovak, sl slovenian, so somali, es spanish,
su sundanese, sw swahili, sv swedish, tl tagalog, tg tajik, ta tamil, tt tatar, te telugu, th thai, bo tibetan,
tr turkish, tk turkmen, uk ukrainian, ur urdu, uz uzbek, ca valencian, vi vietnamese, cy welsh, yi yiddish, yo yoruba
"""

LANGUAGE_CODES = {name: code for code, name in (entry.strip().split(" ", 1) for entry in _LANGUAGES.split(","))}
"""The code for each name that `language=` accepts. It is a copy of transformers' `TO_LANGUAGE_CODE`."""


def build_prompt(start_token: int, config: Mapping[str, Any]) -> list[int]:
    """Build the prompt as Whisper's `generate` does, with a `PLACEHOLDER` for a language that is to be detected.

    `config` is the generation config, with the user's `language` and `task`.
    """
    language, task = config.get("language"), config.get("task")
    prompt: list[int | None] = [start_token]
    if language is None and task is None:
        prompt += [token for _, token in config.get("forced_decoder_ids") or []]
    elif not config.get("is_multilingual", True) or not config.get("lang_to_id"):
        raise Error("This Whisper has no language or task to choose. Leave out language= and task=.")
    if config.get("lang_to_id") and prompt[1:2] in ([], [None]):
        prompt[1:2] = [PLACEHOLDER if language is None else _find_language_token(language, config["lang_to_id"])]
    if task is not None or language is not None:
        task_tokens = config.get("task_to_id", {})
        task = "transcribe" if task is None else task
        if not isinstance(task, str) or task not in task_tokens:
            raise unknown_name_error("task", task, task_tokens)
        prompt.append(task_tokens[task])
    if prompt[-1] != (no_timestamps := config.get("no_timestamps_token_id")):
        prompt.append(no_timestamps)
    return [token for token in prompt if token is not None]


def _find_language_token(language: Any, lang_to_id: Mapping[str, int]) -> int:
    """Look up a language by its name (`"german"`), its code (`"de"`) or its token (`"<|de|>"`)."""
    if not isinstance(language, str):
        raise Error("A file has one default language. Give others to generate(), or in its decoder_input_ids.")
    name = language.lower()
    if (token := lang_to_id.get(name, lang_to_id.get(f"<|{LANGUAGE_CODES.get(name, name)}|>"))) is None:
        raise unknown_name_error("language", language, [each[2:-2] for each in lang_to_id])
    return token
