"""Every result stands beside its input, in the inputs' order, and what is left out is counted."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile
from matplotlib.text import Text

from nbtools.data.samples import sample_images
from nbtools.parity.forward.general import GeneralCase
from nbtools.render import to_html, to_text
from tests.models import exported

SENTENCES = ["Loved it", "A dull film", "Superb", "Far too long", "What a joy", "Never again"]


def words_in(figure):
    figure._repr_png_()
    return "\n".join(each.get_text() for each in figure.findobj(Text))


def assert_in_order(names, shown):
    places = [shown.index(name) for name in names]
    assert places == sorted(places)


def with_logits(texts, expected, actual=None):
    """The parity of a text model, had it given these logits."""
    parity = exported("bert")[1].parity(texts[:1])
    test_case = GeneralCase(exported("bert")[1].bundle, parity.test_case.configs, None, texts, {})
    expected = expected(test_case.feeds[0]["input_ids"]) if callable(expected) else expected
    actual = expected if actual is None else actual(expected.copy())
    return replace(parity, exhibit=test_case.exhibit({"logits": expected}, {"logits": actual}))


def test_a_classifier_shows_each_sentence_with_each_sides_own_label():
    def flip_the_last(logits):
        logits[-1] = logits[-1, ::-1].copy()
        return logits

    logits = np.array([[0, 0, 9], [9, 0, 0]] * 3, np.float32)
    parity = with_logits(SENTENCES, logits, flip_the_last)
    lines = [line.split() for line in to_text(parity).splitlines() if "(0.9998)" in line]
    assert [" ".join(line[:-4]) for line in lines] == SENTENCES
    assert [(line[-4], line[-2]) for line in lines] == [("2", "2"), ("0", "0")] * 2 + [("2", "2"), ("0", "2")]
    assert_in_order(SENTENCES, to_html(parity))
    assert_in_order(SENTENCES, words_in(parity.plot()))


def test_rows_that_do_not_fit_are_counted():
    texts = [f"Text {row}." for row in range(120)]
    parity = with_logits(texts, np.eye(3, dtype=np.float32)[np.arange(120) % 3])
    assert len(parity.exhibit.rankings) == 120
    assert "The first 100 of 120 inputs" in to_text(parity)
    assert "The 16 of 120 inputs" in words_in(parity.plot())


def test_a_token_classifier_labels_every_real_token_of_each_input():
    def change_one(logits):
        logits[1, 1] = [0, 0, 5]
        return logits

    parity = with_logits(["ab", "cdef"], lambda ids: np.tile(np.float32([5, 0, 0]), (*ids.shape, 1)), change_one)
    short, long = parity.exhibit.rankings
    assert len(long.tokens) == len(short.tokens) + 2
    assert "a/0 b/0" in to_text(parity)
    assert f"the same, except {long.tokens[1].token}/2" in to_text(parity)
    assert f"{long.tokens[1].token}/2" in words_in(parity.plot())


def test_a_single_score_stands_beside_its_input():
    parity = with_logits(SENTENCES, np.arange(6, dtype=np.float32)[:, None])
    assert ["Superb", "2.0000", "2.0000"] in [line.split() for line in to_text(parity).splitlines()]
    assert_in_order(SENTENCES, words_in(parity.plot()))


def test_embeddings_are_named_by_their_texts():
    parity = exported("bert")[1].parity(SENTENCES)
    first_column = [line.strip().split("  ")[0] for line in to_text(parity).splitlines()]
    assert [name for name in first_column if name in SENTENCES] == SENTENCES
    assert_in_order(SENTENCES, words_in(parity.plot()))
    assert "the first 10 of 12" in words_in(exported("bert")[1].parity(SENTENCES * 2).plot())


@pytest.mark.parametrize("name", ["resnet", "mgp-str", "clip", "sam", "vitpose", "wavlm"])
def test_files_are_named_by_their_paths(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = [f"file{row}.{'wav' if name == 'wavlm' else 'png'}" for row in (4, 2, 0, 1, 3)]
    for row, file in enumerate(files):
        if name == "wavlm":
            soundfile.write(file, np.sin(np.arange(4000 + 500 * row) / (row + 2)), 16000)
        else:
            sample_images(row)[0].save(file)
    parity = exported(name)[1].parity(files, **({"text": ["a ball", "a cat"]} if name == "clip" else {}))
    assert_in_order(files, to_text(parity))
    if name in ("sam", "vitpose"):
        assert f"{files[parity.exhibit.row]}, where the two sides differ most of 5" in words_in(parity.plot())
    else:
        assert_in_order(files, words_in(parity.plot()))


@pytest.mark.parametrize("count", [1, 4, 40])
def test_a_classifiers_plot_has_one_wide_scale_and_no_text_on_another(count):
    parity = with_logits(["Text"] * count, np.random.default_rng(0).normal(size=(count, 9)).astype(np.float32))
    long = [f"label {index}, " + "with a very long name, " * 5 for index in range(6)]
    rankings = [replace(each, input="A long sentence. " * 20, labels=long) for each in parity.exhibit.rankings]
    figure = replace(parity, exhibit=replace(parity.exhibit, rankings=rankings)).plot()
    figure._repr_png_()
    bars, _errors = sorted(figure.axes, key=lambda axes: -axes.bbox.y0)
    assert figure.bbox.width <= 700
    assert bars.bbox.width > 400
    texts = [*bars.texts, *bars.get_yticklabels()]
    boxes = [each.get_window_extent().padded(-1) for each in texts]
    assert min(each.get_fontsize() for each in texts) >= 9
    assert all(figure.bbox.contains(*box.p0) and figure.bbox.contains(*box.p1) for box in boxes)
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
