"""What the benchmarks give to the models."""

from collections.abc import Sequence

import numpy as np
import transformers

TEXTS = (
    "The museum's oldest clock was built for a merchant who never lived to see it finished. It has seven dials, only "
    "three of which still move, and every morning a volunteer winds it with an iron key the size of a hammer.",
    "If the printer does not respond, switch it off, wait thirty seconds and switch it on again. Check that the cable "
    "sits firmly at both ends, and that no paper is stuck behind the rear flap, before you call the help desk.",
    "Most of the valley's farmers sold their sheep after the dry summer and planted olive trees instead. The first "
    "harvest took six years to come, and by then the price of oil had fallen by almost a third.",
    "She read the letter twice on the train and once more on the platform. Nothing in it explained why her brother "
    "had left the city, but the stamp was from a country that neither of them had ever mentioned.",
    "A bridge expands in the heat and shrinks in the cold, so engineers leave gaps in the deck and rest it on bearings "
    "that can slide. When those bearings rust, the forces go into the piers, which were never meant to carry them.",
    "The committee met on Tuesday to discuss the budget for next year. After two hours it had agreed to repair the "
    "library's roof, to postpone the new swimming pool, and to meet again in the spring.",
    "To make the soup, fry the onions slowly until they are brown, add the stock and a bay leaf, and let it simmer "
    "for half an hour. Serve it with toasted bread and as much cheese as your guests will accept.",
)
QUESTIONS = (
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "How do I prepare for a job interview?",
    "Explain how vaccines work.",
)
_REPEATED_LENGTH = 3


def prompt(model: str, length: int, start: int = 0) -> np.ndarray:
    """So many tokens of English, as a batch of one."""
    ids = transformers.AutoTokenizer.from_pretrained(model)(" ".join(TEXTS), add_special_tokens=False)["input_ids"]
    return np.array([ids[start : start + length]]).reshape(1, length)


def chat(model: str, question: str) -> np.ndarray:
    """One question in the model's chat template, as a batch of one."""
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(model), [{"role": "user", "content": question}]
    return np.array([tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]])


def features(model: str) -> np.ndarray:
    """One window of noise, in which Whisper hears the same word again and again. That flatters prompt lookup."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(model)
    noise = np.random.default_rng(0).normal(0, 0.1, extractor.n_samples)
    return np.ascontiguousarray(extractor(noise, sampling_rate=extractor.sampling_rate).input_features, np.float32)


def measure_repetition(prompt: np.ndarray, tokens: Sequence[int]) -> float:
    """The fraction of the new tokens that end a run of three which has occurred before, in the prompt or the answer."""
    text = [*prompt[0].tolist(), *tokens]
    runs = [tuple(text[end - _REPEATED_LENGTH : end]) for end in range(_REPEATED_LENGTH, len(text) + 1)]
    return float(np.mean([runs[index] in runs[:index] for index in range(len(runs) - len(tokens), len(runs))]))
