"""`s.predict` against PyTorch, and how each kind of output is read."""

from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import nbtools as nb
from nbtools import surgery as S
from nbtools.data.samples import sample_images
from nbtools.parity.forward.general import GeneralCase
from nbtools.render import to_html
from nbtools.tasks.answers import read_prediction
from tests.models import ONE_PASS, assert_close, exported
from tests.widgets.files import silu_file

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ada", "love", "##lace", "in", "new", "york", "where", ","]


def word_piece_tokenizer():
    core = tokenizers.BertWordPieceTokenizer({word: index for index, word in enumerate(WORDS)})
    special = dict(zip(("pad_token", "unk_token", "cls_token", "sep_token", "mask_token"), WORDS, strict=False))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(core.to_str()),
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        **special,
    )


def read(outputs, inputs, labels=(), model="bert", **keywords):
    """The prediction of a model, had it given these outputs."""
    session = exported(model)[1]
    tokenizer = word_piece_tokenizer() if model == "bert" else None
    configs = SimpleNamespace(
        tokenizer=tokenizer,
        processor=tokenizer or session.processor,
        labels=dict(enumerate(labels)),
        model=SimpleNamespace(num_labels=len(labels)),
    )
    prediction = read_prediction(GeneralCase(session.bundle, configs, None, inputs, keywords), outputs)
    assert to_html(prediction)
    return prediction


def peaks(indices, width):
    return 20 * np.eye(width, dtype=np.float32)[np.array(indices)]


def labels_of(answer):
    return [label for label, _ in answer.scores]


@pytest.mark.quick
def test_a_classifier_gives_pytorchs_probabilities_beside_each_image(tmp_path):
    model, session = exported("resnet")
    images = [sample_images(variant)[0] for variant in range(3)]
    files = [tmp_path / name for name in ("c.png", "a.png", "b.png")]
    for image, file in zip(images, files, strict=True):
        image.save(file)
    with torch.no_grad():
        expected = model(**session.processor(images, return_tensors="pt")).logits
    prediction = session.predict(files)
    assert_close(prediction.outputs["logits"], expected.numpy())
    assert [answer.input for answer in prediction.answers] == ["c.png", "a.png", "b.png"]
    for answer, best in zip(prediction.answers, zip(*expected.softmax(-1).topk(5), strict=True), strict=True):
        assert labels_of(answer) == [model.config.id2label[index] for index in best[1].tolist()]
        assert [score for _, score in answer.scores] == pytest.approx(best[0].tolist(), abs=1e-5)
    assert to_html(prediction).count("<img") == 3
    assert "built-in" not in repr(prediction)


@pytest.mark.parametrize("name", ONE_PASS)
def test_every_model_of_one_pass_has_an_answer_for_its_samples(name):
    session = exported(name)[1]
    prediction = session.predict()
    assert "built-in samples" in repr(prediction)
    assert prediction.answers
    assert all(answer.input and (answer.text or answer.scores) for answer in prediction.answers)
    assert "<table" in to_html(prediction)
    assert session.task.describe_accepted_inputs(session.bundle).kind in ("text", "image", "audio")


def test_embeddings_leave_out_the_padding_and_name_their_neighbours():
    hidden = np.zeros((3, 4, 2), np.float32)
    hidden[:, :3] = np.array([[1, 0], [0, 1], [1, 0.1]])[:, None]
    hidden[[0, 2], 3] = [[0, 99], [-99, 0]]
    first, _, last = read({"last_hidden_state": hidden}, ["ada", "new york", "love"]).answers
    assert labels_of(first) == ["love", "new york"]
    assert last.scores[0] == ("ada", pytest.approx(1 / np.hypot(1, 0.1)))


def test_a_token_classifier_joins_word_pieces_and_entities():
    labels = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    logits = peaks([[1, 1, 2, 0, 0, 3, 4, 0, 3, 0], [0, 0, 0, 1, 1, 1, 1, 1, 1, 1]], 5)
    found, none = read({"logits": logits}, ["Ada Lovelace in New York, York", "in"], labels).answers
    assert labels_of(found) == ["ada lovelace: PER", "new york: LOC", "york: LOC"]
    assert not none.scores


def test_a_masked_word_is_filled_in():
    filled, plain = read({"logits": peaks([[0, 0, 10, 0], [0] * 4], len(WORDS))}, ["new [MASK]", "new"]).answers
    assert filled.scores[0] == ("york", pytest.approx(1))
    assert "Write [MASK]" in plain.text


def test_an_answer_is_a_span_of_the_context_and_never_of_the_question():
    starts, ends = (2 * peaks([1], 8) + peaks([index], 8) for index in (5, 6))
    prediction = read({"start_logits": starts, "end_logits": ends}, "Where", text_pair="Ada in New York")
    assert prediction.answers[0].input == "Where | Ada in New York"
    assert labels_of(prediction.answers[0]) == ["New York"]


def test_a_pair_reaches_the_model_as_its_tokenizer_makes_it():
    model, session = exported("bert")
    tokenizer, seconds = word_piece_tokenizer(), ["in new york", "love"]
    session.task.configs.processor = tokenizer
    with torch.no_grad():
        expected = model(**tokenizer(["ada"] * 2, seconds, padding=True, return_tensors="pt")).pooler_output
    assert_close(session.predict("ada", text_pair=seconds).outputs["pooler_output"], expected.numpy())
    assert session.parity("ada", text_pair=seconds)
    with pytest.raises(nb.Error, match="3 texts cannot be paired with 2"):
        session.predict(["ada"] * 3, text_pair=seconds)


@pytest.mark.parametrize("logits", [[[0, 9, 0], [0, 0, 9]], [[-9, 9], [-9, -9]]], ids=["softmax", "sigmoid"])
def test_a_detector_lists_only_what_it_found(logits):
    outputs = {"logits": np.float32([logits]), "pred_boxes": np.float32([[[0.5, 0.5, 0.5, 0.25], [0.1] * 4]])}
    (answer,) = read(outputs, sample_images()[:1], ["cat", "dog"], "resnet").answers
    assert (labels_of(answer), answer.boxes) == (["dog"], [(0.25, 0.375, 0.75, 0.625)])


def test_a_segmentation_gives_each_classs_share_and_a_depth_map_its_range():
    logits = peaks([[[1, 1], [1, 0]]], 3).transpose(0, 3, 1, 2)
    (answer,) = read({"logits": logits}, sample_images()[:1], ["sky", "road", "car"], "resnet").answers
    assert answer.scores == [("road", 0.75), ("sky", 0.25)]
    (answer,) = read({"predicted_depth": np.float32([[[1, 2], [3, 7]]])}, sample_images()[:1], model="resnet").answers
    assert "from 1 (dark) to 7" in answer.text


@pytest.mark.quick
def test_a_plain_file_names_its_dummy_inputs_and_a_decoder_is_sent_to_generate(tmp_path):
    session = nb.load(silu_file(tmp_path / "toy.onnx"))
    assert "Dummy inputs: x [1, 2]" in repr(session.predict())
    session.apply(S.rename({"y": "logits"}))
    prediction = session.predict({"x": [[1, 0]]})
    assert not prediction.note
    assert_close(prediction.outputs["logits"], torch.nn.functional.silu(torch.tensor([[1.0, 2]])).numpy())
    assert labels_of(prediction.answers[0]) == ["class 1", "class 0"]
    with pytest.raises(nb.Error, match=r"Use generate\(\)"):
        exported("gpt2")[1].predict("Hello")
