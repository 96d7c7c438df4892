"""The test cases of the kept folders in `generated.json`, and the summary of a result that is stored there."""

import numpy as np
import torch

TEXTS = ["Hi", "Hello"]
_VOICES = {"inputs": TEXTS, "speaker_embeddings": np.linspace(-1, 1, 8).reshape(2, 4)}
_TEXT_CASES = {
    "greedy": {"inputs": TEXTS, "max_new_tokens": 6, "no_repeat_ngram_size": 1},
    "beams": {"inputs": TEXTS, "max_new_tokens": 6, "no_repeat_ngram_size": 1, "num_beams": 3},
}


def chirp(seconds):
    times = np.arange(round(16000 * seconds)) / 16000
    return (0.1 * np.sin(2 * np.pi * 900 * times**2)).astype(np.float32)


_RECORDINGS = {"inputs": [chirp(0.9), chirp(0.4)], "max_new_tokens": 6, "no_repeat_ngram_size": 1}
CASES = {
    "speech": {
        "given dropout mask": {
            **_VOICES,
            "minlenratio": 2.0,
            "maxlenratio": 2.0,
            "prenet_mask": (np.arange(2 * 5 * 8).reshape(2, 5, 8) % 3 > 0).astype(np.int64),
        },
        "seeded dropout": {**_VOICES, "maxlenratio": 3.0},
        "stop threshold": {**_VOICES, "threshold": 0.0, "minlenratio": 1.0},
    },
    "music": {
        "greedy": {"inputs": TEXTS, "max_new_tokens": 10, "do_sample": False, "guidance_scale": 1.0},
        "guidance": {"inputs": TEXTS, "max_new_tokens": 10, "do_sample": False, "guidance_scale": 3.0},
        "seeded sampling": {"inputs": TEXTS, "max_new_tokens": 10},
    },
    "whisper": {
        "detected language": _RECORDINGS,
        "beams": {**_RECORDINGS, "language": "de", "task": "translate", "num_beams": 2},
        "long form": {"inputs": [chirp(2.3)], "return_timestamps": True},
    },
    "merged_decoder": _TEXT_CASES,
    "indirect_cache": _TEXT_CASES,
}


def generate_summary(session, arguments):
    """Generate from a fixed seed, and return the tokens and a summary of any audio as plain JSON values."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        result = session.generate(**arguments)
    fields = ("text", "language", "sampling_rate", "audio_lengths", "spectrogram_lengths")
    exact = {"sequences": result.sequences.tolist()} | {name: getattr(result, name, None) for name in fields}
    close = {"sequences_scores": None if result.sequences_scores is None else result.sequences_scores.tolist()}
    for name in ("audio", "spectrogram"):
        if (array := getattr(result, name, None)) is not None:
            rows = array.reshape(len(array), -1)
            exact[f"{name}_shape"] = list(array.shape)
            close[f"{name}_rms"] = np.sqrt((rows**2).mean(axis=1)).tolist()
            close[f"{name}_samples"] = rows[:, np.linspace(0, rows.shape[1] - 1, 24).astype(int)].tolist()
    return {
        kind: {name: value for name, value in values.items() if value is not None}
        for kind, values in {"exact": exact, "close": close}.items()
    }
