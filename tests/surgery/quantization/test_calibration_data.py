"""Calibration data: every kind of model runs on every kind of example, and bad data is refused before any work."""

import re

import numpy as np
import onnx
import pytest

import nbtools as nb
from nbtools import surgery as S
from nbtools.base import progress
from nbtools.data.samples import sample_audio, sample_images
from nbtools.runtime.engine import Engine
from nbtools.runtime.runner import RuntimeOptions
from nbtools.tasks.calibration import split_text
from tests.models import batch, exported

TEXTS = [f"Sentence {number} is {'very ' * (number % 3)}short." for number in range(8)]
IMAGES = [image for variant in range(2) for image in sample_images(variant)]
RECORDINGS = [each[:4000] for variant in range(2) for each in sample_audio(16000, variant)]


class RecordingEngine(Engine):
    """Keeps what each graph is fed."""

    def __init__(self, bundle):
        super().__init__(bundle, RuntimeOptions())
        self.fed = {part: [] for part in bundle}

    def runner(self, part):
        if part not in self._runners:
            runner = super().runner(part)
            run = runner.run
            runner.run = lambda feeds, **options: (self.fed[part].append(dict(feeds)), run(feeds, **options))[1]
        return self._runners[part]


def calibrate(s, examples):
    engine = RecordingEngine(s.bundle)
    s.task.prepare_calibration(s.bundle, examples).run(engine)
    return engine.fed


def all_feeds(fed):
    return [feeds for runs in fed.values() for feeds in runs]


@pytest.fixture
def file(tmp_path):
    text = (
        '<ir_version: 8, opset_import: ["": 18]> g (float[n, 3] x, float[n, 3] y) => (float[n, 3] z) { z = Add(x, y) }'
    )
    onnx.save(onnx.parser.parse_model(text), tmp_path / "add.onnx")
    return nb.load(tmp_path / "add.onnx")


@pytest.mark.quick(name=["gpt2"])
@pytest.mark.parametrize(
    ("name", "examples"),
    [
        ("gpt2", TEXTS),
        ("t5", TEXTS),
        ("bert", TEXTS),
        ("sentence-transformers", TEXTS),
        ("whisper", RECORDINGS),
        ("wavlm-classification", RECORDINGS),
        ("qwen2_audio", RECORDINGS),
        ("trocr", IMAGES),
        ("resnet", IMAGES),
        ("clip", [*IMAGES[:2], *TEXTS[:2]]),
        ("musicgen", TEXTS),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_every_graph_runs_once_for_each_example_and_on_the_built_in_samples(name, examples):
    _, s = exported(name)
    fed = calibrate(s, iter(examples))
    assert min(map(len, fed.values())) == len(examples)
    assert all(calibrate(s, None).values())


@pytest.mark.parametrize("name", ["gpt2", "t5", "bert"])
def test_padding_is_taken_out_of_a_batch(name):
    _, s = exported(name)
    given = batch(8, 12, padded=True)
    feeds = next(runs for runs in calibrate(s, [given]).values() if "input_ids" in runs[0] and len(runs) == 8)
    assert all(each["attention_mask"].all() for each in feeds)
    assert [each["input_ids"][0].tolist() for each in feeds] == [
        row[start:].tolist() for start, row in enumerate(given["input_ids"])
    ]


@pytest.mark.parametrize("name", ["gpt2", "bert", "sentence-transformers"])
def test_a_long_text_is_cut_into_windows_and_none_of_it_is_lost(name):
    _, s = exported(name)
    text = " ".join(f"word{number}" for number in range(400))
    rows = [each["input_ids"][0] for each in all_feeds(calibrate(s, [text]))]
    assert len(rows) > 1
    decoded = "".join(s.processor.decode(row, skip_special_tokens=True) for row in rows)
    assert re.findall(r"word\d+", decoded.replace(" ", "")) == text.split()


def test_a_text_without_spaces_is_cut_too():
    pieces = list(split_text("語" * 1000, len, 64))
    assert "".join(pieces) == "語" * 1000 and max(map(len, pieces)) <= 64


def test_a_decoder_is_teacher_forced_on_its_own_output_for_the_real_recording():
    _, s = exported("whisper")
    fed = calibrate(s, RECORDINGS)
    features = s.processor(RECORDINGS[1], sampling_rate=16000, return_tensors="np")["input_features"]
    np.testing.assert_allclose(fed["encoder"][1]["input_features"], features, atol=1e-5)
    tokens = next(each for each in fed["decoder"][1].values() if each.dtype == np.int64 and each.max() > 1)
    generated = s.generate(RECORDINGS[1], max_new_tokens=4, return_dict_in_generate=True).sequences
    assert tokens[0, : generated.shape[1]].tolist() == generated[0].tolist()


@pytest.mark.parametrize(
    ("name", "surgery"),
    [
        ("gpt2", S.split_prefill()),
        ("gpt2", S.static_cache(slots=2, max_length=16)),
        ("bert", S.fix_shapes(batch_size=2, max_length=16)),
    ],
    ids=["split", "static", "fixed"],
)
def test_other_layouts_and_fixed_shapes_are_calibrated(name, surgery):
    _, s = exported(name)
    s.apply(surgery)
    assert all(calibrate(s, TEXTS).values()) and all(calibrate(s, None).values())


def test_the_given_engine_runs_after_an_input_was_renamed():
    @S.define(promise="interface")
    def call_it_tokens(draft):
        draft.graph.inputs[0].name = "tokens"

    _, s = exported("bert")
    s.apply(call_it_tokens())
    assert ["tokens" in each for each in all_feeds(calibrate(s, TEXTS))] == [True] * len(TEXTS)


def test_a_plain_file_takes_dicts_of_arrays_with_progress(file):
    examples = [{"x": np.full((1, 3), number), "y": [[1, 2, 3]]} for number in range(4)]
    reports = []
    with progress.listening(reports.append):
        assert [each["x"][0, 0] for each in all_feeds(calibrate(file, examples))] == [0, 1, 2, 3]
    assert "calibrating on example 4 of 4" in reports


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"x": np.ones((1, 3))}, "Example 4 of calibration .* also needs y"),
        ({"x": np.ones((1, 4)), "y": np.ones((1, 3))}, r"x has the shape \[1, 4\]"),
        ({"x": np.full((1, 3), np.nan), "y": np.ones((1, 3))}, "x holds NaN"),
        ("a text", "takes dicts of arrays"),
    ],
)
def test_one_bad_example_is_named_before_any_run(file, last, message):
    with pytest.raises(nb.Error, match=message):
        file.task.prepare_calibration(file.bundle, [{"x": np.ones((1, 3)), "y": np.ones((1, 3))}] * 4 + [last])


@pytest.mark.parametrize(
    ("name", "examples", "message"),
    [
        ("gpt2", [], "calibration is empty"),
        ("gpt2", ["", " "] * 8, "only empty texts"),
        ("gpt2", ["", *TEXTS, None], f"Example {len(TEXTS) + 1} of calibration is None"),
        ("gpt2", ["Too short."], "too little .* at least 8 texts or 128 tokens"),
        ("gpt2", IMAGES, "is an image .* takes text"),
        ("gpt2", [[10**6] * 200], "outside the vocabulary"),
        ("resnet", IMAGES[:1], "has 1 example, .* at least 4 examples"),
        ("resnet", TEXTS, "is a text .* takes images"),
        ("whisper", RECORDINGS[:1], "at least 4 examples or 10 seconds"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_data_that_is_empty_too_little_or_of_the_wrong_kind_is_refused(name, examples, message):
    _, s = exported(name)
    with pytest.raises(nb.Error, match=message):
        s.task.prepare_calibration(s.bundle, examples)


def test_blank_entries_are_left_out():
    _, s = exported("gpt2")
    assert len(all_feeds(calibrate(s, ["", *TEXTS, "\n"]))) == len(TEXTS)


def test_blame_takes_a_folder_and_a_generator_as_calibration_does(tmp_path):
    _, s = exported("resnet")
    for number, image in enumerate(IMAGES):
        image.save(tmp_path / f"{number}.png")
    step = s.preview(S.quantize_static(calibration=tmp_path))
    assert step.blame(str(tmp_path)).kl == step.blame(iter(IMAGES)).kl == step.blame(IMAGES).kl > 0
