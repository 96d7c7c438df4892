"""Put ONNX's own backend test models through load, view, run, `simplify`, save and parity.

`make test-backend` runs them all. A model counts if plain ONNX Runtime gives its expected outputs, and then every
stage has to hold. Of any other model only the run may be refused, or give other outputs. The models run in forked
processes, so that one which kills its process is reported like any other failure.
"""

from __future__ import annotations

import argparse
import multiprocessing
import random
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from onnx.backend.test.loader import DATA_DIR, load_model_tests

import nbtools as nb
from nbtools import surgery as S

HOLDS, NOT_COUNTED, FAILS = "hold", "are refused or computed wrong by plain ONNX Runtime", "fail"
SECONDS_PER_MODEL = 300


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    inputs: list
    outputs: list
    rtol: float = 1e-3
    atol: float = 1e-7

    @property
    def feeds(self):
        weights = {each.name for each in self.model.graph.initializer}
        names = [each.name for each in self.model.graph.input if each.name not in weights]
        return dict(zip(names, self.inputs, strict=False))


def to_python(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return list(map(to_python, value))
    return value if value is None else np.asarray(value)


def read_values(files, declared):
    """Read the `.pb` files of a test data set, each as the type that the graph declares for it."""
    return [
        numpy_helper.to_list(onnx.SequenceProto.FromString(file.read_bytes()))
        if info.type.HasField("sequence_type")
        else numpy_helper.to_array(onnx.load_tensor(file))
        for file, info in zip(sorted(files), declared, strict=False)
    ]


def collect_cases(with_networks):
    """List the models of the installed package: one for each operator's test, small graphs, and whole networks."""
    with warnings.catch_warnings(action="ignore"):
        generated = load_model_tests(kind="node")
    cases = [
        Case(each.name, each.model, *(to_python(list(side)) for side in each.data_sets[0]), each.rtol, each.atol)
        for each in generated
    ]
    for file in Path(DATA_DIR).glob("*/*/model.onnx"):
        model, data = onnx.load(file), file.with_name("test_data_set_0")
        inputs, outputs = data.glob("input_*.pb"), data.glob("output_*.pb")
        values = read_values(inputs, model.graph.input), read_values(outputs, model.graph.output)
        cases.append(Case(file.parent.name, model, *values))
    for file in Path(DATA_DIR).glob("light/*.onnx") if with_networks else ():
        model = onnx.load(file)
        outputs = read_values(file.parent.glob(f"{file.stem}_output_*.pb"), model.graph.output)
        # ONNX's own runner computes these outputs from this ramp.
        ramp = (np.arange(3 * 224 * 224) / (3 * 224 * 224)).astype(np.float32).reshape(1, 3, 224, 224)
        cases.append(Case(file.stem, model, [ramp], outputs, rtol=2e-3))
    return sorted(cases, key=lambda case: case.name)


def assert_same(actual, expected, case):
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs, case)
    elif expected is None:
        assert actual is None
    elif expected.dtype.kind in "OUS":
        assert actual.tolist() == expected.tolist()
    else:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        wide = np.float64 if expected.dtype.isbuiltin == 2 else expected.dtype
        np.testing.assert_allclose(actual.astype(wide), expected.astype(wide), case.rtol, case.atol)


def run_plainly(file, case):
    """Run a file with nothing of ours. `None` stands for an optional input that is left out."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(file, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    return session.run(None, {name: each for name, each in case.feeds.items() if each is not None})


def succeeds(call):
    try:
        call()
    except Exception:
        return False
    return True


def check_all_stages(case, file):
    def check_run(session):
        assert_same(list(session.run(**case.feeds).values()), case.outputs, case)

    session = nb.load(file)
    assert str(session) and session._repr_html_() and str(session.view())
    check_run(session)
    assert not nb.diff(session.save(file.with_name("copy.onnx")), file)
    step = session.apply(S.simplify())
    assert str(step)
    check_run(session)
    assert (parity := step.parity(case.feeds)).ok, parity.verdict
    try:
        assert (parity := step.parity()).ok, parity.verdict
    except nb.Error as error:
        # Many of these inputs are shapes or indices, for which dummy values are out of range.
        assert "dumm" in str(error), error
    saved = session.save(file.with_name("saved")) / "model.onnx"
    assert_same(run_plainly(saved, case), case.outputs, case)
    for full_check in (False, True):
        if succeeds(lambda: onnx.checker.check_model(file, full_check)):  # noqa: B023
            onnx.checker.check_model(saved, full_check)
    assert not nb.diff(session, nb.load(saved.parent))


def check_nothing_breaks(case, file):
    """Check a model that plain ONNX Runtime does not get right. Return whether our own run is right."""
    session = nb.load(file)
    assert str(session) and str(session.view())
    step = session.preview(S.simplify())
    assert not nb.diff(session.save(file.with_name("saved")), file)
    try:
        outputs = list(session.run(**case.feeds).values())
    except nb.Error:
        return False
    assert (parity := step.parity(case.feeds)).ok, parity.verdict
    return succeeds(lambda: assert_same(outputs, case.outputs, case))


def judge(case):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(case.model, file := Path(folder, "model.onnx"))
        try:
            if succeeds(lambda: assert_same(run_plainly(file, case), case.outputs, case)):
                check_all_stages(case, file)
                return HOLDS, ""
            return NOT_COUNTED, "right here" if check_nothing_breaks(case, file) else ""
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = next(frame for frame in frames if frame.name.startswith("check_"))
            message = " ".join(str(error).split())[:400]
            return FAILS, f"`{own.line}`: {type(error).__name__} in {frames[-1].name}: {message}"


def judge_in_children(cases):
    """Yield the outcome of each case. After a process has died or hung, a new one takes the remaining cases."""
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(cases):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=lambda: [sender.send(judge(case)) for case in cases[done:]])  # noqa: B023
        child.start()
        sender.close()
        try:
            while done < len(cases) and receiver.poll(SECONDS_PER_MODEL):
                yield receiver.recv()
                done += 1
        except EOFError:
            child.join()
        finally:
            child.kill()
            child.join()
        if done < len(cases):
            yield FAILS, f"its process hung or ended, with the status {child.exitcode}"
            done += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, help="Take this many at random, without the whole networks.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="Take the models whose names match this regular expression.")
    arguments = parser.parse_args()
    cases = [case for case in collect_cases(not arguments.sample) if re.search(arguments.only, case.name)]
    if arguments.sample:
        cases = random.Random(arguments.seed).sample(cases, arguments.sample)
    counts, right_here = Counter(), 0
    for case, (outcome, remark) in zip(cases, judge_in_children(cases), strict=True):
        counts[outcome] += 1
        right_here += outcome == NOT_COUNTED and bool(remark)
        if outcome == FAILS:
            print(f"{case.name}: {remark}", flush=True)
    print(f"Of {len(cases)} models: {'; '.join(f'{counts[each]} {each}' for each in (HOLDS, FAILS, NOT_COUNTED))}.")
    print(f"Of the last group, {right_here} give the expected outputs through nbtools all the same.")
    return bool(counts[FAILS])


if __name__ == "__main__":
    sys.exit(main())
