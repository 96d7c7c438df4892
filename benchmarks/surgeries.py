"""Time each fusion on a real model, and each surgery's dry run: python -m benchmarks.surgeries [MODEL]"""

import sys
import time

import nbtools as nb
from nbtools import surgery as S
from nbtools.session.catalogue import definitions, try_out

FUSIONS = (S.fuse_activations, S.fuse_norms, S.pack_qkv, S.fuse_linear, S.pad_vocab, S.last_token_logits, S.simplify)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    session = nb.export(model)
    seconds = {}
    for definition in definitions():
        start = time.perf_counter()
        try_out(definition, session.bundle)
        seconds[definition.name] = time.perf_counter() - start
    slowest = max(seconds, key=seconds.__getitem__)
    print(f"The catalogue takes {sum(seconds.values()):.1f} s, of which {slowest} {seconds[slowest]:.1f} s.")
    for definition in FUSIONS:
        if (step := session.preview(definition())).matched:
            session.apply(step)
    print(session.benchmark(repeats=5))
    print(session.profile())


if __name__ == "__main__":
    main(*sys.argv[1:])
