"""The export's last check sees what a model does in its own generate."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers

import nbtools as nb
from nbtools.conversion.options import Options
from nbtools.conversion.verification.checks import FOR_A_FEW_RUNS
from nbtools.conversion.verification.generation import GenerateDiffers, verify_generation
from nbtools.conversion.verification.oracle import Oracle
from nbtools.models.registry import create_task, load_families
from nbtools.runtime.engine import Engine
from tests.models import altered, batch, exported, fingerprint


def with_methods(model, **methods):
    """A copy of `model` in a subclass. Each method gets the inherited one before its arguments."""

    def bound(name, method):
        return lambda self, *args, **kwargs: method(getattr(super(custom, self), name), *args, **kwargs)

    members = {name: bound(name, method) for name, method in methods.items()}
    custom = type("Custom", (type(model),), {**members, "__module__": __name__})
    other = copy.deepcopy(model)
    other.__class__ = custom
    return other


def compare(name, change=lambda model: model, **text):
    """Check the shared export of a tiny model against a changed model, which saves tracing it again."""
    model, session = exported(name)
    bundle = session.bundle
    plan = load_families()[bundle.origin.family].plan(model, Options())
    engine = Engine(bundle, FOR_A_FEW_RUNS)
    return verify_generation(
        Oracle(change(model), plan),
        engine,
        plan.parts[0],
        replace(bundle.text_spec, **text),
        create_task(bundle).create_generator,
    )


def adds_a_default(name, value):
    return lambda inherited, *args, **kwargs: inherited(*args, **{name: value, **kwargs})


def drops_the_last_token(inherited, *args, **kwargs):
    return inherited(*args, **kwargs)[:, :-1]


def prepends_a_token(inherited, input_ids, attention_mask, **kwargs):
    ids, mask = (torch.nn.functional.pad(each, (1, 0), value=1) for each in (input_ids, attention_mask))
    return inherited(input_ids=ids, attention_mask=mask, **kwargs)


def forgets_the_mask(inherited, *args, **kwargs):
    return {**inherited(*args, **kwargs), "attention_mask": None}


def caps_the_positions(inherited, *args, **kwargs):
    inputs = inherited(*args, **kwargs)
    return {**inputs, "position_ids": inputs["position_ids"].clamp(max=200)}


class RoundingCache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys.bfloat16().float(), values, *args, **kwargs)


def brings_a_cache(inherited, *args, **kwargs):
    return inherited(*args, cache=RoundingCache(), **kwargs)


def own_loop(choose):
    def generate(inherited, input_ids, attention_mask, max_new_tokens):
        for _ in range(max_new_tokens):
            positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
            logits = inherited.__self__(input_ids, attention_mask=attention_mask, position_ids=positions).logits
            input_ids = torch.cat([input_ids, choose(logits[:, -1:], -1)], 1)
            attention_mask = torch.nn.functional.pad(attention_mask, (0, 1), value=1)
        return input_ids

    return generate


@pytest.mark.parametrize(
    ("name", "method", "override", "finding"),
    [
        ("gpt2", "generate", adds_a_default("repetition_penalty", 1.05), "other logits processors"),
        ("gpt2", "generate", adds_a_default("num_beams", 2), "different sequences"),
        ("gpt2", "generate", adds_a_default("do_sample", True), "other logits processors"),
        ("gpt2", "generate", drops_the_last_token, "returned tokens differ"),
        ("gpt2", "generate", own_loop(torch.argmin), "returned tokens differ"),
        ("llama", "generate", prepends_a_token, "different sequences"),
        ("llama", "generate", brings_a_cache, "logits are off"),
        ("llama", "prepare_inputs_for_generation", forgets_the_mask, "padded, at new token 1 the logits"),
        ("llama", "prepare_inputs_for_generation", caps_the_positions, "sequence_length=1021"),
        ("t5", "prepare_inputs_for_generation", forgets_the_mask, "logits are off"),
        ("whisper", "generate", adds_a_default("task", "translate"), "different sequences"),
        ("trocr", "generate", adds_a_default("no_repeat_ngram_size", 1), "other logits processors"),
    ],
)
def test_what_a_subclass_does_in_generate_is_found_and_named(name, method, override, finding):
    with pytest.raises(GenerateDiffers, match=rf"{finding}.* overrides .*Custom\.{method}"):
        compare(name, lambda model: with_methods(model, **{method: override}))


@pytest.mark.parametrize("override", [lambda inherited, **kwargs: inherited(**kwargs), own_loop(torch.argmax)])
def test_an_override_that_changes_nothing_passes(override):
    verification = compare("gpt2", lambda model: with_methods(model, generate=override))
    assert (len(verification.checks), verification.notes) == (2, ())


def test_wrong_graphs_are_not_blamed_on_generate():
    with pytest.raises(nb.Error, match="the fault is in the graphs") as caught:
        compare("gpt2", lambda model: altered(model, "transformer.ln_f.weight", lambda weight: weight * 1.01))
    assert not isinstance(caught.value, GenerateDiffers)


def test_what_could_not_be_compared_is_noted():
    assert "across 5000 tokens, which is too long" in compare("llama", thresholds=(5000,)).notes[0]
    verification = compare("gpt2", lambda model: with_methods(model, generate=lambda *_, **__: 1 / 0))
    assert not verification.checks and "itself fails: division by zero" in verification.notes[0]


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("speecht5", lambda inherited, **kwargs: inherited(**kwargs) * 1.01),
        ("musicgen", adds_a_default("guidance_scale", 2.0)),
        ("musicgen", lambda inherited, **kwargs: inherited(**kwargs) * 0.9),
    ],
)
def test_models_that_make_sound_are_compared_too(name, override):
    model, session = exported(name)
    assert create_task(session.bundle).verify_generation(model, session.bundle).checks
    with pytest.raises(GenerateDiffers, match=r"Custom\.generate"):
        create_task(session.bundle).verify_generation(with_methods(model, generate=override), session.bundle)


def test_a_refused_export_does_not_trace_again_and_leaves_the_model_as_found():
    def keeps_state(inherited, **kwargs):
        inherited.__self__.calls = 1
        inherited.__self__.generation_config.repetition_penalty = 2.0
        return inherited(**kwargs)

    model = with_methods(nb.tiny("llama"), generate=keeps_state)
    before, rng = fingerprint(model), torch.get_rng_state()
    export = nb.stepwise(model)
    with pytest.raises(nb.Error, match="its own generate"):
        export.finish()
    assert "the rest are copies" in export.stages["clean up"].result.record.notes[0]
    assert fingerprint(model) == before and torch.equal(torch.get_rng_state(), rng)


class Branching(torch.nn.Module):
    def forward(self, states):
        return states * 2 if states.shape[1] > 3000 else states


def test_a_branch_beyond_the_sizes_that_were_tried_is_refused_at_run_time():
    model = nb.tiny("llama", num_hidden_layers=1)
    model.model.norm = Branching()
    session = nb.export(model)
    for call in (session.run, session.generate):
        with pytest.raises(nb.Error, match="right only up to 3,000"):
            call(**batch(1, 3001))


def test_a_patch_that_is_wrong_only_late_in_the_text_is_named():
    def wrong(self, positions):
        return self.weight[positions] * (positions < 200)[..., None]

    model = nb.tiny("gpt2", num_hidden_layers=1)
    patch = nb.Patch((model.transformer.wpe, "forward"), wrong, "A test.", name="late")
    with pytest.raises(nb.Error, match=r"The cause is the patch 'late'.*sequence_length=256"):
        nb.export(model, patches=[patch])
