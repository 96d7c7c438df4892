"""The names by which Whisper's `language=` can be given, each behind its code.

The tokens that Whisper's decoder starts from.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from nbtools.base.errors import Error, unknown_name_error

_TABLE = """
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

CODES = {name: code for code, name in (entry.strip().split(" ", 1) for entry in _TABLE.split(","))}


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
            raise unknown_name_error("task", task, tasks)
        prompt.append(tasks[task])
    if prompt[-1] != (untimed := config.get("no_timestamps_token_id")):
        prompt.append(untimed)
    return [token for token in prompt if token is not None]


def _language_token(language: Any, tokens: Mapping[str, int]) -> int:
    if not isinstance(language, str):
        raise Error("A file has one default language. Give others to generate(), or in its decoder_input_ids.")
    name = language.lower()
    if (token := tokens.get(name, tokens.get(f"<|{CODES.get(name, name)}|>"))) is None:
        raise unknown_name_error("language", language, [each[2:-2] for each in tokens])
    return token
