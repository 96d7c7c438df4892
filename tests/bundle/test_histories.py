"""Any sequence of exact surgeries, undos, redos, saves and loads keeps PyTorch's tokens."""

import random

import pytest

import nbtools as nb
from nbtools import surgery as S
from tests.models import exported, prompts_for
from tests.surgery.applicability import BUILT_IN

EXACT = [each() for each in BUILT_IN if each.promise == "exact" and not each.required]
# These change the ports, and not the tokens.
EXACT += [S.last_token_logits(), S.shared_buffer(), S.split_prefill(), S.static_cache(slots=2), S.generation_loop()]
MOVES = ["apply"] * 4 + ["undo", "undo", "redo", "redo", "save", "save", "load"]


class Walk:
    """A session, beside the plain lists that say what its recipe has to be."""

    def __init__(self, session, folder, chance):
        self.session, self.folder, self.chance = session, folder, chance
        self.earlier, self.done, self.undone, self.saved = [], [], [], None
        self.matched = 0

    def apply(self):
        surgery, before = self.chance.choice(EXACT), self.session.bundle
        try:
            self.matched += self.session.apply(surgery).matched
        except nb.Error as error:
            # Only an earlier step may rule it out. Any other failure has another library's exception behind it.
            if not self.earlier + self.done:
                raise
            if not isinstance(error.__cause__, nb.Error | None) or self.session.bundle is not before:
                raise
        else:
            self.done, self.undone = [*self.done, surgery.name], []

    def undo(self):
        if self.done:
            self.session.undo()
            self.undone.append(self.done.pop())

    def redo(self):
        if self.undone:
            self.session.redo()
            self.done.append(self.undone.pop())

    def save(self):
        # A split or a single file has other graphs than the earlier save.
        self.session.save(self.folder, overwrite=True)
        self.saved = self.earlier + self.done

    def load(self):
        if self.saved is None:
            self.save()
        self.session, self.earlier, self.done, self.undone = nb.load(self.folder), self.saved, [], []


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_any_history_keeps_the_tokens(name, seed, tmp_path):
    model, session = exported(name)
    inputs = {**prompts_for(model, 2), "max_new_tokens": 4}
    expected, walk = model.generate(**inputs).tolist(), Walk(session, tmp_path, random.Random(f"{name} {seed}"))
    moves = [*walk.chance.choices(MOVES, k=14), "save", "load"]
    for index, move in enumerate(moves):
        before = walk.session.bundle
        getattr(walk, move)()
        story = moves[: index + 1], walk.earlier + walk.done
        assert [step.surgery for step in walk.session.recipe.steps] == story[1], story
        if walk.session.bundle is not before:
            assert walk.session.generate(**inputs).sequences.tolist() == expected, story
    assert walk.matched, f"No surgery matched in {moves}."
