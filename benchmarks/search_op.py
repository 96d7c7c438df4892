"""How often generation_op's best beam is the one that transformers finds. The full stop ends a text, so that many do.

Run: python benchmarks/search_op.py [HUB ID OR SAVED FOLDER OF A GPT-2]
"""

import itertools
import sys
from pathlib import Path

import nbtools as nb
from nbtools import surgery as S

OPENINGS = ("The", "My old", "Last night the", "Nobody knew why the", "For the first time in many years, a")
NOUNS = ("dog", "teacher", "river", "company", "machine", "city", "train", "doctor")
PROMPTS = [f"{opening} {noun}" for noun, opening in itertools.product(NOUNS, OPENINGS)]


def texts(session: nb.Session, **settings: object) -> list[str]:
    batches = (PROMPTS[start : start + len(OPENINGS)] for start in range(0, len(PROMPTS), len(OPENINGS)))
    return [text for batch in batches for text in session.generate(batch, **settings).text]


def main(source: str = "distilbert/distilgpt2") -> None:
    session = nb.load(source) if Path(source).is_dir() else nb.export(source)
    (full_stop,) = session.processor(".")["input_ids"]
    print(f"{source}, 4 beams, 16 new tokens, {len(PROMPTS)} prompts in padded batches of {len(OPENINGS)}")
    for early_stopping in (True, False):
        settings = {"num_beams": 4, "max_new_tokens": 16, "eos_token_id": full_stop, "early_stopping": early_stopping}
        # Without the file, this is transformers' own search over the same graph.
        expected = texts(session, **settings)
        session.apply(S.generation_op(**settings))
        same = sum(ours == theirs for ours, theirs in zip(texts(session), expected, strict=True))
        session.undo()
        print(f"early_stopping={early_stopping}: {same} of {len(PROMPTS)} texts are the same")


if __name__ == "__main__":
    main(*sys.argv[1:])
