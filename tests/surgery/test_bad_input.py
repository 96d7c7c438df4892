"""What users get wrong when they call, define or apply a surgery. test_own_surgeries.py has the faulty edits."""

import itertools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.base import progress
from tests.models import exported
from tests.surgery.applicability import BUILT_IN

PROMPT = {"input_ids": [[5, 6, 7]], "max_new_tokens": 2}
MLP = "transformer.h.0.mlp"


def with_required(definition, **arguments):
    required = {name: ["Some text."] * 8 if name == "calibration" else MLP for name in definition.required}
    return definition(**{**required, **arguments})


@pytest.mark.parametrize("definition", BUILT_IN, ids=lambda definition: definition.name)
def test_each_parameter_refuses_what_is_not_of_its_type(definition):
    for name, parameter in definition.__signature__.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            continue
        if name == "calibration":
            for value in (-1, float("nan"), object(), True, "8", []):
                with pytest.raises(nb.Error, match=r"calibration (must be a list of examples|is empty)|'8'"):
                    with_required(definition, calibration=value)
            continue
        kinds = str(parameter.annotation)
        wrong = [-1, [[2]], float("nan"), object(), *[True] * ("bool" not in kinds), *["8"] * ("str" not in kinds)]
        for value in [*wrong, *[1] * ("bool" in kinds), *[0, 1.5] * ("int" in kinds)]:
            with pytest.raises(nb.Error, match=rf"{definition.name} cannot take (this )?{name}.*(Pass |can store)"):
                with_required(definition, **{name: value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: S.pad_vocab(0), "multiple=0. Pass a whole number from 1 up to 4,096."),
        (lambda: S.quantize_weights(bits=3), "Pass 4 or 8, or None."),
        (lambda: S.quantize_dynamic(exclude=[3]), r"Pass a list \(each entry a text\), or a text, or None."),
        (lambda: S.last_token_logits("no"), "Pass True or False."),
        (lambda: S.static_cache(slot=2), "Did you mean 'slots'"),
        (lambda: S.extract(), r"Call it as extract\(module: str, part: str \| None = None\)"),
        (lambda: S.fuse_norms(exported("gpt2")[1]), "hand the result to s.preview"),
        (lambda: S.define("lossy"), r"@S.define\(promise="),
        (lambda: S.define(promise="lossless"), "Did you mean 'lossy'|Choose from"),
        (lambda: S.define(promis="lossy"), "Did you mean 'promise'"),
        (lambda: S.define(lambda draft: None), "with def"),
        (lambda: S.define(yields), "no async or yield"),
        (lambda: S.define(takes_nothing), "must take a draft"),
        (lambda: S.define(takes_any_number), "only named parameters"),
    ],
)
def test_a_wrong_call_says_what_to_write(call, message):
    with pytest.raises(nb.Error, match=message):
        call()


def yields(draft):
    yield


def takes_nothing(): ...


def takes_any_number(draft, *names): ...


@pytest.mark.parametrize(
    ("name", "surgeries", "message"),
    [
        ("gpt2", [S.extract("transformer.h.0.mpl")], f"Did you mean '{MLP}'"),
        ("gpt2", [S.extract("")], "Unknown module ''"),
        ("gpt2", [S.extract(MLP, part="encoder")], "Choose from: decoder"),
        ("gpt2", [S.expose("transformer.h.9")], "Unknown module or value"),
        ("gpt2", [S.quantize_dynamic(exclude="lm_haed")], "Did you mean 'lm_head'"),
        ("gpt2", [S.quantize_weights(eight_bits="mlp")], r"write '\*.mlp'"),
        ("gpt2", [S.to_float16(op_block_list="softmax")], "Did you mean 'Softmax'"),
        ("gpt2", [S.shared_buffer(10**12)], "Lower it"),
        ("gpt2", [S.static_cache(slots=10**12)], "limit"),
        ("gpt2", [S.group_query_attention(world_size=3)], "does not divide"),
        ("gpt2", [S.generation_loop(**{"a); print(1": 1})], "Unknown generation_loop setting"),
        ("gpt2", [S.generation_loop(eos_token_id="end")], "eos_token_id='end'"),
        ("gpt2", [S.generation_op(eos_token_id=[[1], [2, 3]])], "eos_token_id"),
        ("gpt2", [S.generation_op(weights="all")], "Pass 'hoisted' or 'shared' or 'separate'"),
        ("gpt2", [S.static_cache(), S.shared_buffer()], "Undo that step"),
        ("gpt2", [S.generation_loop(), S.static_cache()], "Undo generation_loop"),
        ("gpt2", [S.generation_op(), S.shared_buffer()], "keeps the cache itself.*Undo generation_op"),
        ("bert", [S.fix_shapes(sizes={"lenght": 4})], "Unknown dynamic axis"),
        ("bert", [S.fix_shapes(max_length=10**6)], "Choose from 1 to"),
        ("resnet", [S.fix_shapes(sizes={"height": 10**5, "width": 10**5})], "past the limit"),
    ],
)
def test_what_does_not_fit_the_model_is_refused_and_nothing_changes(name, surgeries, message):
    _, session = exported(name)
    *earlier, last = surgeries
    steps = [session.apply(each) for each in earlier]
    with pytest.raises(nb.Error, match=message):
        session.apply(last)
    assert session.history == steps


def test_a_step_belongs_to_the_state_that_it_was_previewed_on():
    _, session = exported("gpt2")
    older, foreign = session.preview(S.fuse_norms()), exported("llama")[1].preview(S.fuse_norms())
    applied = session.apply(S.fuse_activations())
    for step in (older, foreign, applied):
        with pytest.raises(nb.Error, match=r"apply\(step.surgery\)"):
            session.apply(step)
    assert session.history == [applied]
    session.undo()
    assert session.apply(older) is older


@pytest.mark.parametrize("single_file", [S.generation_loop, S.generation_op], ids=lambda each: each.name)
def test_a_setting_that_has_no_effect_is_named(single_file):
    _, session = exported("gpt2")
    expected = session.generate(**PROMPT).sequences
    step = session.apply(single_file(temperature=0.7, top_p=1.0, length_penalty=2))
    assert "temperature=0.7 has no effect without do_sample=True" in str(step)
    assert "length_penalty=2 has no effect without num_beams" in str(step)
    assert "top_p=1.0 has" not in str(step)
    np.testing.assert_array_equal(session.generate(**PROMPT).sequences, expected)
    assert "no effect" not in str(session.preview(single_file(temperature=0.7, do_sample=True)))


def test_a_name_from_a_saved_folder_stays_text_in_the_snippet():
    bundle, name = exported("t5")[1].bundle, 'ids = print("ran")\nx'
    renamed = replace(
        bundle, spec=replace(bundle.text_spec, encoder_input=replace(bundle.text_spec.encoder_input, name=name))
    )
    code = nb.Session(renamed, None).preview(S.generation_loop()).after.search.snippet
    compiled = compile(code, "snippet", "exec")
    assert "print" not in compiled.co_names
    assert name in str(compiled.co_consts).encode().decode("unicode_escape")


def interrupt_at(number):
    reports = itertools.count()

    def listener(_doing):
        if next(reports) == number:
            raise KeyboardInterrupt

    return listener


@pytest.mark.parametrize("definition", BUILT_IN, ids=lambda definition: definition.name)
def test_an_interrupt_leaves_the_session_as_it_was(definition):
    _, session = exported("gpt2")
    surgery, reports, before = with_required(definition), [], ir.to_proto(session.bundle["decoder"])
    with progress.listening(reports.append):
        session.preview(surgery)
    with pytest.raises(KeyboardInterrupt), progress.listening(interrupt_at(len(reports) // 2)):
        session.apply(surgery)
    assert (session.history, ir.to_proto(session.bundle["decoder"])) == ([], before)


def test_an_interrupt_does_not_spoil_a_slow_import(tmp_path):
    """The package interrupts the main thread once one of its modules is in."""
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow" / "first.py").write_text("")
    (tmp_path / "slow" / "__init__.py").write_text(
        "import signal, sys, threading\nimport slow.first\n"
        "signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)\nsys.interrupted.wait()"
    )
    code = (
        "import sys, threading\nfrom nbtools.base.imports import preload\nsys.interrupted = threading.Event()\n"
        "try: preload('slow')\nexcept KeyboardInterrupt: sys.interrupted.set()\nimport slow\nslow.first"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
