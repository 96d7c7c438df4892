"""Locate, blame and repair on distilgpt2: python -m benchmarks.diagnosis [--threads 2] [--plots FOLDER]"""

import argparse
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import nbtools as nb
from nbtools import surgery as S
from nbtools.parity.measurements import kl_divergence

PLANTED = "transformer.h.4.mlp.c_fc"

# Seen neither by the ranking nor by a repair's check.
FRESH = (
    "The museum's oldest clock was built for a merchant who never lived to see it finished. It has seven dials, only "
    "three of which still move, and every morning a volunteer winds it with an iron key the size of a hammer.",
    "If the printer does not respond, switch it off, wait thirty seconds and switch it on again. Check that the cable "
    "is firmly connected. Should the light keep flashing, call the number on the back and quote your serial number.",
    '"You never told me that you could swim," she said. He shrugged, wrung the water out of his shirt, and sat down on '
    "the bank. The dog, which had caused all the trouble, was already asleep in the sun.",
    "Volcanic soils are rich in minerals, which is why so many people farm on the slopes of mountains that may one day "
    "erupt. In Java, some of the most crowded villages in the world lie within ten miles of an active crater.",
)


@S.define
def plant_a_fault(draft):
    draft.set_weight(f"{PLANTED}.weight", draft.weight(f"{PLANTED}.weight") * 1.05)


@contextmanager
def timed(what):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"{what}: {time.perf_counter() - wall:.1f} s ({time.process_time() - cpu:.1f} CPU s)")


def fresh_logits(session):
    rows = (session.processor(text, return_tensors="np").input_ids for text in FRESH)
    return np.concatenate([session.run(input_ids=ids)["logits"][0] for ids in rows])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="distilbert/distilgpt2", help="or a folder in which it was saved")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--plots", type=Path)
    options = parser.parse_args()
    session = nb.load(options.model) if Path(options.model).is_dir() else nb.export(options.model)
    session.configure(threads=options.threads)

    parity = session.preview(plant_a_fault()).parity()
    with timed("locate (must reach 15 s)"):
        location = parity.locate()
    print(f"  planted in {PLANTED}, found in {location.module}")

    step = session.preview(S.quantize_dynamic(exclude=[]))
    with timed("blame (must reach 90 s)"):
        blame = step.blame()
    worst = ", ".join(f"{share.module} {share.kl:.2g}" for share in blame.ranking[:3])
    print(f"  KL {blame.kl:.2g} over {blame.count} positions; worst (must be lm_head): {worst}")
    with timed("repair"):
        repair = blame.repair(max_kl=0.02)
    print(f"  {repair.recipe_step}: held-out KL {repair.kl:.2g}")

    expected, full = fresh_logits(session), session.sizes().total_bytes
    print(f"On {len(expected)} fresh positions (an 8-bit recipe must reach 0.02 at 40%):")
    recipes = {str(step.surgery.recipe_step): step.surgery, "its repair": repair}
    four_bits = S.quantize_weights(bits=4), S.quantize_weights(bits=4, eight_bits="lm_head")
    others = S.quantize_dynamic(), S.quantize_weights(), *four_bits, S.to_float16()
    for name, surgery in {**recipes, **{str(each.recipe_step): each for each in others}}.items():
        session.apply(surgery)
        kl, share = kl_divergence(expected, fresh_logits(session)).mean(), session.sizes().total_bytes / full
        print(f"  {name}: KL {kl:.2g} at {share:.0%} of the size")
        session.undo()

    if options.plots:
        options.plots.mkdir(parents=True, exist_ok=True)
        location.plot().savefig(options.plots / "locate.png")
        blame.plot().savefig(options.plots / "blame.png")


if __name__ == "__main__":
    main()
