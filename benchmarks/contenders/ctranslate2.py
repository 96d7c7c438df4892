import json
from pathlib import Path

import ctranslate2
import transformers

from benchmarks.common import THREADS
from benchmarks.contenders import WHISPER_PREFIX, Generate, Task, kind_of


def convert(model: str, folder: Path, variant: str) -> None:
    ctranslate2.converters.TransformersConverter(model).convert(str(folder), quantization=variant or "float32")


def load(model: str, folder: Path, variant: str) -> Generate:
    settings = {"compute_type": variant or "float32", "intra_threads": THREADS}
    if kind_of(model) == "SpeechSeq2Seq":
        return _transcriber(model, ctranslate2.models.Whisper(str(folder), **settings))
    vocabulary = json.loads(next(folder.glob("*vocabulary.json")).read_bytes())
    ids = {token: index for index, token in enumerate(vocabulary)}
    is_decoder = kind_of(model) == "CausalLM"
    loaded = (ctranslate2.Generator if is_decoder else ctranslate2.Translator)(str(folder), **settings)

    def generate(task: Task) -> list[int]:
        batch = [[vocabulary[index] for index in task.source[0]]]
        if is_decoder:
            lengths = {"min_length": task.new, "max_length": task.new, "include_prompt_in_result": False}
            return loaded.generate_batch(batch, beam_size=task.beams, **lengths)[0].sequences_ids[0]
        lengths = {"min_decoding_length": task.new, "max_decoding_length": task.new}
        return [ids[token] for token in loaded.translate_batch(batch, beam_size=task.beams, **lengths)[0].hypotheses[0]]

    return generate


def _transcriber(model: str, loaded: ctranslate2.models.Whisper) -> Generate:
    """It has no least length, so the end token is suppressed. It fills half of `max_length`."""
    end = transformers.GenerationConfig.from_pretrained(model).eos_token_id

    def generate(task: Task) -> list[int]:
        features = ctranslate2.StorageView.from_array(task.source)
        search = {"beam_size": task.beams, "max_length": 2 * task.new, "suppress_tokens": [-1, end]}
        return loaded.generate(features, [WHISPER_PREFIX], **search)[0].sequences_ids[0]

    return generate
