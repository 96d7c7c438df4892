"""What each exact recipe gains over the fresh export. `optimize()` is chosen from this table."""

from collections.abc import Callable, Mapping
from functools import partial

import nbtools as nb
from benchmarks.common import MODELS, WHISPER, Spread, alternate, print_table, seconds
from benchmarks.contenders import Task
from benchmarks.contenders.nbtools import opened, optimized
from benchmarks.inputs import features, prompt
from nbtools import surgery as S

Work = Callable[[nb.Session], object]

_NEW_TOKENS = 16
_LAST = S.last_token_logits(optional=True)
_FUSIONS = [S.fuse_activations(), S.fuse_norms(), _LAST]
CACHES = {
    "Shared": [*_FUSIONS, S.shared_buffer()],
    "Shared, the rest fused": [*_FUSIONS, S.shared_buffer(), S.multi_head_attention()],
    "Indirect": [*_FUSIONS, S.pack_qkv(), S.indirect_cache()],
    "Static": [*_FUSIONS, S.pack_qkv(), S.static_cache(4, 256 + _NEW_TOKENS + 1)],
}


def run(rounds: int) -> None:
    rows = []
    for name, model in {**MODELS, "whisper-tiny": WHISPER}.items():
        task = Task(features(model) if model == WHISPER else prompt(model, 256), _NEW_TOKENS, 4)
        work = partial(nb.Session.generate, **task.keywords())
        rows.append([name, *_gains(model, CACHES, work, rounds)])
    print_table(["4 beams", *CACHES, "`optimize()`"], rows)


def _gains(model: str, recipes: Mapping[str, list[S.Surgery]], work: Work, rounds: int) -> list[Spread]:
    """The fresh export's time over that of each recipe."""
    sessions = [opened(model) for _ in range(1 + len(recipes))] + [optimized(model)]
    for session, recipe in zip(sessions[1:], recipes.values(), strict=False):
        for surgery in recipe:
            session.apply(surgery)
    timed = {str(index): partial(seconds, partial(work, session)) for index, session in enumerate(sessions)}
    # Not counted, since it loads the graphs.
    alternate(timed, 1)
    fresh, *others = map(Spread, alternate(timed, rounds).values())
    return [fresh / each for each in others]
