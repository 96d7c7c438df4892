"""`s.evaluate` against the same figures computed in PyTorch, on a copy of the model with the same damage."""

import copy
import weakref
from html import escape

import numpy as np
import pytest
import soundfile
import torch
from onnx import TensorProto, helper, numpy_helper, save
from transformers import BertForSequenceClassification

import nbtools as nb
from nbtools import surgery as S
from nbtools.base import progress
from nbtools.cli import main
from nbtools.data.dummy_media import draw_prompts
from nbtools.data.passages import SENTENCES
from nbtools.data.samples import sample_audio, sample_images
from tests.models import altered, exported
from tests.parity.test_parity import texts_of
from tests.surgery.quantization.test_quantizers import load_plain_file

TEXTS = [sentence[: 20 + 3 * (number % 7)].strip() for number, sentence in enumerate(SENTENCES[:24])]
IMAGES = [image for variant in range(3) for image in sample_images(variant)]


def damage(name, weight, size=0.3):
    """Return the model, a copy with noise in one of its vectors, and a session with the same noise."""
    model, session = exported(name)
    noise = np.random.default_rng(0).normal(0, size, model.get_parameter(weight).shape).astype(np.float32)

    @S.define(promise="lossy")
    def add_noise(draft):
        if weight in draft.graph.initializers:
            draft.set_weight(weight, draft.weight(weight) + noise)

    session.apply(add_noise())
    return model.eval(), altered(model, weight, lambda each: each + torch.tensor(noise)).eval(), session


def kl_of(expected, actual):
    log_p, log_q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1).ravel()


@torch.no_grad()
def run_each(model, processor, texts):
    return [model(**processor(text, return_tensors="pt")) for text in texts]


@pytest.fixture(scope="module")
def classifier():
    """A classifier whose step moves the boundary between its first two classes to the middle of the texts."""
    encoder, base = exported("bert")
    config = copy.deepcopy(encoder.config)
    config.id2label, config.initializer_range = dict(enumerate(["NEGATIVE", "NEUTRAL", "POSITIVE"])), 0.2
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = BertForSequenceClassification(config)
    session = nb.export(model, processor=base.processor)
    logits = torch.cat([each.logits for each in run_each(model.eval(), session.processor, TEXTS)])
    best, second = logits.mean(0).argsort(descending=True)[:2]
    shift = torch.zeros(logits.shape[1])
    shift[second] = (logits[:, best] - logits[:, second]).sort().values[11:13].mean()

    @S.define(promise="lossy")
    def shift_bias(draft):
        draft.set_weight("classifier.bias", draft.weight("classifier.bias") + shift.numpy())

    session.apply(shift_bias())
    return model, session, logits, logits + shift


@pytest.mark.quick
def test_a_decoder_gets_pytorchs_perplexity_and_kl():
    model, other, session = damage("gpt2", "transformer.ln_f.weight")
    evaluation = session.evaluate(iter(TEXTS))
    rows = [session.processor(text, return_tensors="pt").input_ids for text in TEXTS]
    with torch.no_grad():
        theirs, ours = ([side(input_ids=ids, labels=ids) for ids in rows] for side in (model, other))
    for metrics, outputs in ((evaluation.reference_metrics, theirs), (evaluation.metrics, ours)):
        loss = np.average([each.loss for each in outputs], weights=[ids.shape[1] - 1 for ids in rows])
        assert metrics["perplexity"] == pytest.approx(np.exp(loss), rel=1e-4)
    pairs = [(a.logits, b.logits) for a, b in zip(theirs, ours, strict=True)]
    assert evaluation.metrics["kl"] == pytest.approx(
        torch.cat([kl_of(*pair) for pair in pairs]).mean().item(), rel=1e-3
    )
    assert evaluation.changed == [at for at, (a, b) in enumerate(pairs) if (a.argmax(-1) != b.argmax(-1)).any()] != []
    low, high = evaluation.intervals["kl"]
    assert low < evaluation.metrics["kl"] < high


def test_an_exact_export_is_the_same_and_a_long_text_is_scored_whole():
    model, session = exported("gpt2")
    text, window = " ".join(SENTENCES[:8]), model.config.n_positions
    evaluation = session.evaluate([text])
    ids = session.processor(text, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = torch.cat([model.eval()(input_ids=each).logits[0] for each in ids.split(window, dim=1)])
    loss = torch.nn.functional.cross_entropy(logits[:-1], ids[0, 1:])
    assert evaluation.metrics["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
    assert evaluation.metrics["kl"] < 1e-9
    for fact in ("the same as for PyTorch", f"{ids.shape[1]:,} positions", f"windows of {window} tokens"):
        assert fact in str(evaluation)


@pytest.mark.parametrize("surgery", [S.last_token_logits(), S.static_cache(slots=1, max_length=16)])
def test_other_forms_of_a_decoder_score_every_token_too(surgery):
    _, session = exported("gpt2")
    texts = [text[:12] for text in TEXTS[:3]]
    before = session.evaluate(texts).metrics
    session.apply(surgery)
    assert session.evaluate(texts).metrics == pytest.approx(before, rel=1e-4, abs=1e-9)


@pytest.mark.quick
def test_a_classifier_gets_its_accuracy_and_the_examples_that_changed(classifier):
    model, session, theirs, ours = classifier
    labels = theirs.argmax(-1)
    changed = (labels != ours.argmax(-1)).nonzero().ravel().tolist()
    names = [model.config.id2label[each].lower() for each in labels.tolist()]
    for given, batch_size in ((labels, 1), (names, 5), (map(str, labels.tolist()), 100)):
        evaluation = session.evaluate(np.array(TEXTS), given, batch_size=batch_size)
        assert evaluation.changed == changed
        assert evaluation.reference_metrics["accuracy"] == 1
        assert evaluation.metrics["accuracy"] == evaluation.metrics["agreement"] == (24 - len(changed)) / 24 < 1
        assert evaluation.metrics["kl"] == pytest.approx(kl_of(theirs, ours).mean().item(), rel=1e-2)
    assert [each.input for each in evaluation.changes] == [TEXTS[index] for index in changed]
    assert "a loss beyond noise" in str(evaluation)
    assert evaluation.size == session.sizes().total_bytes
    assert 0 < evaluation.latency["p50"] <= evaluation.latency["p90"] <= evaluation.latency["p99"]
    assert "accuracy" not in session.evaluate(TEXTS[:2]).metrics


def test_a_tokenizers_batch_is_one_example_for_each_row(classifier):
    _, session, theirs, _ = classifier
    batch = session.processor(TEXTS, padding=True, return_tensors="np")
    assert session.evaluate(batch, theirs.argmax(-1)).changed == session.evaluate(TEXTS).changed


def test_a_text_beyond_a_classifiers_limit_is_cut_with_a_warning(classifier):
    assert "1 of 2 texts had more than the model's" in str(classifier[1].evaluate(["Short", "Long. " * 500]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": [0]}, "1 label for 2 examples"),
        ({"labels": iter(int, 1)}, "over 2 labels for 2 examples"),
        ({"labels": [0, 99]}, "example 1 is 99, which is no class"),
        ({"labels": [0, -1]}, "example 1 is -1"),
        ({"labels": [0, 0.5]}, "example 1 is 0.5"),
        ({"labels": [0, "happy"]}, "Unknown class 'happy'"),
        ({"labels": [0, None]}, "Example 1 has no label"),
        ({"labels": [0, [0, 1]]}, "Example 1 has 2 labels"),
        ({"labels": "positive"}, "must be a list"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"label": [0, 1]}, "labels"),
        ({"colour": 1}, "colour"),
    ],
)
def test_arguments_that_do_not_fit_are_refused_before_the_work(classifier, arguments, message):
    reports = []
    with progress.listening(reports.append), pytest.raises(nb.Error, match=message):
        classifier[1].evaluate(TEXTS[:2], **arguments)
    assert not any(each.startswith("example") for each in reports)


@pytest.mark.parametrize(
    ("name", "data", "arguments", "message"),
    [
        ("gpt2", TEXTS[:2], {"labels": [0, 1]}, "no use for labels"),
        ("gpt2", TEXTS[:2], {"batch_size": 2}, "batch_size"),
        ("gpt2", IMAGES, {}, "is an image"),
        ("gpt2", [], {}, "data is empty"),
        ("sentence-transformers", TEXTS[:2], {"labels": [0, 1]}, "no use for labels"),
        ("t5", TEXTS[:2], {"labels": [0, 1]}, "writes text"),
        ("t5", TEXTS[:2], {"do_sample": True}, "do_sample"),
        ("resnet", TEXTS, {}, "takes images"),
        ("speecht5", TEXTS, {}, "no metric for generated speech"),
    ],
)
def test_what_a_kind_of_model_cannot_use_is_refused(name, data, arguments, message):
    with pytest.raises(nb.Error, match=message):
        exported(name)[1].evaluate(data, **arguments)


def test_an_encoder_decoder_gets_the_perplexity_of_its_targets():
    model, other, session = damage("t5", "decoder.final_layer_norm.weight")
    sources, targets = TEXTS[:5], TEXTS[5:10]
    evaluation = session.evaluate(sources, targets, max_new_tokens=4)
    inputs = [session.processor(a, text_target=b, return_tensors="pt") for a, b in zip(sources, targets, strict=True)]
    with torch.no_grad():
        theirs, ours = ([side(**each) for each in inputs] for side in (model, other))
    for metrics, outputs in ((evaluation.reference_metrics, theirs), (evaluation.metrics, ours)):
        loss = np.average([each.loss for each in outputs], weights=[each.labels.shape[1] for each in inputs])
        assert metrics["perplexity"] == pytest.approx(np.exp(loss), rel=1e-4)
    kl = torch.cat([kl_of(a.logits, b.logits) for a, b in zip(theirs, ours, strict=True)])
    assert evaluation.metrics["kl"] == pytest.approx(kl.mean().item(), rel=1e-3)
    assert "stopped at the token limit" in str(evaluation)


def test_embeddings_get_their_cosine_and_neighbour_overlap():
    model, session = exported("sentence-transformers")
    session.apply(S.quantize_weights(bits=4, exclude=[]))
    evaluation = session.evaluate(TEXTS)
    ours = [session.run(**session.processor([text], return_tensors="np"))["sentence_embedding"] for text in TEXTS]
    sides = [torch.nn.functional.normalize(torch.tensor(each)) for each in (model.encode(TEXTS), np.vstack(ours))]
    assert 1 - evaluation.metrics["cosine"] == pytest.approx(1 - (sides[0] * sides[1]).sum(-1).mean().item(), rel=1e-2)
    theirs, ours = ((each @ each.T).fill_diagonal_(-1).topk(10).indices.tolist() for each in sides)
    overlap = np.mean([len({*a} & {*b}) / 10 for a, b in zip(theirs, ours, strict=True)])
    assert evaluation.metrics["neighbour_overlap"] == pytest.approx(overlap, abs=0.01)
    assert evaluation.changed == [at for at in range(len(TEXTS)) if theirs[at][0] != ours[at][0]]
    session.undo()
    assert session.evaluate(TEXTS[:3] * 3).changed == []


def test_speech_gets_its_word_error_rate_from_a_folder(tmp_path):
    _, session = exported("whisper")
    for name, samples in zip("ab", sample_audio(8000), strict=True):
        soundfile.write(tmp_path / f"{name}.WAV", np.stack([samples, samples], axis=1), 8000)
    (tmp_path / "metadata.csv").write_text("file_name,transcription\na.WAV,one two three\nb.WAV,four\n")
    evaluation = session.evaluate(tmp_path, max_new_tokens=2)
    # The random model writes one wrong word at most, so each of the four is missing or replaced.
    assert evaluation.metrics["wer"] == evaluation.reference_metrics["wer"] == 1
    assert evaluation.changed == []


def test_a_folder_of_images_has_its_subfolders_as_labels(tmp_path):
    model, session = exported("resnet")
    with torch.no_grad():
        top = model.eval()(**session.processor(IMAGES, return_tensors="pt")).logits.argmax(-1).tolist()
    labels = [(top[0] + 1) % model.config.num_labels, *top[1:]]
    for number, (image, label) in enumerate(zip(IMAGES, labels, strict=True)):
        (folder := tmp_path / model.config.id2label[label]).mkdir(exist_ok=True)
        image.convert("RGBA").save(folder / f"{number}.PNG")
    assert session.evaluate(tmp_path, batch_size=4).metrics["accuracy"] == 5 / 6


@pytest.mark.parametrize(
    ("name", "data", "arguments", "metric"),
    [
        ("clip", IMAGES, {}, "neighbour_overlap"),
        ("clip", IMAGES, {"text": ["a ball", "a block"]}, "agreement"),
        ("clip", TEXTS[:3], {}, "cosine"),
        ("sam", IMAGES[:1], {}, "iou"),
        ("wav2vec2", sample_audio(16000), {}, "agreement"),
        ("trocr", IMAGES[:1], {"max_new_tokens": 2}, "agreement"),
    ],
)
def test_other_kinds_of_model_agree_with_pytorch(name, data, arguments, metric):
    evaluation = exported(name)[1].evaluate(data, **arguments)
    assert evaluation.metrics[metric] == pytest.approx(1, abs=1e-4)
    assert evaluation.changed == []


def test_a_prompt_with_audio_is_scored_on_the_answer():
    _, session = exported("qwen2_audio")
    evaluation = session.evaluate([draw_prompts(session.bundle.text_spec, [1])], max_new_tokens=3)
    assert evaluation.metrics == {"kl": pytest.approx(0, abs=1e-9), "agreement": 1}


def test_a_plain_file_is_compared_with_itself_as_opened(tmp_path):
    rng = np.random.default_rng(0)
    weight, noise, x = (rng.normal(size=shape).astype(np.float32) for shape in ((8, 3), (8, 3), (40, 8)))
    x_info, y_info = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n", k]) for n, k in (("x", 8), ("y", 3)))
    node, constant = helper.make_node("MatMul", ["x", "w"], ["y"]), numpy_helper.from_array(weight, "w")
    graph = helper.make_graph([node], "linear", [x_info], [y_info], [constant])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), tmp_path / "a.onnx")
    session = nb.load(tmp_path / "a.onnx")
    assert "compared with itself" in str(session.evaluate({"x": x}))

    @S.define(promise="lossy")
    def add_noise(draft):
        draft.set_weight("w", weight + noise)

    session.apply(add_noise())
    theirs, ours = x @ weight, x @ (weight + noise)
    for reference in (None, tmp_path / "a.onnx"):
        evaluation = session.evaluate([{"x": row[None]} for row in x], theirs.argmax(-1), reference=reference)
        assert evaluation.changed == np.flatnonzero(theirs.argmax(-1) != ours.argmax(-1)).tolist() != []
        assert (evaluation.metrics["accuracy"], evaluation.reference_metrics["accuracy"]) == (
            1 - len(evaluation.changed) / 40,
            1,
        )
    assert evaluation.metrics["relative_error"] == pytest.approx(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    with pytest.raises(nb.Error, match="dicts of arrays"):
        session.evaluate(TEXTS)


def test_a_plain_file_may_output_the_class_itself(tmp_path):
    x_info = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3])
    label_info = helper.make_tensor_value_info("label", TensorProto.INT64, ["n"])
    for op_type in ("ArgMax", "ArgMin"):
        node = helper.make_node(op_type, ["x"], ["label"], axis=1, keepdims=0)
        graph = helper.make_graph([node], "classifier", [x_info], [label_info])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
        save(model, tmp_path / f"{op_type}.onnx")
    session, data = nb.load(tmp_path / "ArgMax.onnx"), {"x": np.float32([[1, 1, 1], [0, 1, 2], [1, 2, 0]])}
    evaluation = session.evaluate(data, [0, 2.0, "0"], reference=tmp_path / "ArgMin.onnx")
    assert (evaluation.metrics["accuracy"], evaluation.reference_metrics["accuracy"]) == (2 / 3, 1 / 3)
    assert evaluation.changed == [1, 2]
    with pytest.raises(nb.Error, match="label is an integer"):
        session.evaluate(data, ["a", "b", "c"])


def test_an_encoder_reads_a_long_text_in_windows_unless_it_has_a_label():
    _, session = exported("t5")
    session.apply(S.static_cache(slots=1, max_length=8, max_input_length=40))
    text = " ".join(TEXTS[:3])
    evaluation = session.evaluate([text], max_new_tokens=2)
    assert evaluation.metrics == {"kl": pytest.approx(0, abs=1e-9), "agreement": 1}
    assert "ran in windows" in str(evaluation)
    with pytest.raises(nb.Error, match="more than the encoder's 40 tokens"):
        session.evaluate([text], ["No"])


def test_a_pair_of_texts_is_read_as_the_tokenizer_joins_it(classifier):
    _, session, _, _ = classifier
    pairs = list(zip(TEXTS[:4], TEXTS[4:8], strict=True))
    tokenized = [dict(session.processor(*pair, return_tensors="np")) for pair in pairs]
    assert session.evaluate(pairs).metrics == session.evaluate(tokenized).metrics


def test_a_cut_file_is_compared_with_the_graph_after_the_cut(tmp_path):
    session = nb.load(exported("bert")[1].save(tmp_path / "bert.onnx"))
    (model,) = session.bundle.values()
    inner = next(node for node in model.graph if node.op_type == "MatMul").outputs[0].name
    session.apply(S.cut(outputs=[inner]))
    session.apply(S.quantize_weights(bits=4, exclude=[]))
    (model,) = session.bundle.values()
    evaluation = session.evaluate([{each.name: np.ones((1, 3), int) for each in model.graph.inputs}])
    assert "the graph after step 1" in str(evaluation)
    assert 0 < evaluation.metrics["relative_error"] < 0.3


def test_logits_that_are_no_numbers_change_every_answer():
    *_, session = damage("gpt2", "transformer.ln_f.weight", np.nan)
    evaluation = session.evaluate(TEXTS[:6])
    assert evaluation.metrics == {"perplexity": np.inf, "kl": np.inf, "agreement": 0}
    assert evaluation.changed == [*range(6)]
    assert "a loss beyond noise" in str(evaluation)
    assert "not finite" in texts_of(evaluation.plot())


def test_without_its_pytorch_model_a_folder_is_compared_as_opened(tmp_path):
    session = nb.load(exported("gpt2")[1].save(tmp_path))
    session.apply(S.quantize_weights(bits=4, exclude=[]))
    as_opened, with_pytorch = (session.evaluate(TEXTS[:3], reference=each) for each in (None, exported("gpt2")[0]))
    assert "the model as opened" in str(as_opened)
    assert as_opened.metrics == pytest.approx(with_pytorch.metrics, rel=1e-2)


def test_a_listener_sees_the_progress_and_can_cancel(classifier):
    def listen(message):
        if message == "example 3 of 24":
            raise KeyboardInterrupt

    with progress.listening(listen), pytest.raises(KeyboardInterrupt):
        classifier[1].evaluate(TEXTS)


def test_the_inputs_are_shown_as_text_and_stay_out_of_a_report(classifier, tmp_path):
    _, session, theirs, _ = classifier
    texts = [*TEXTS, *(f"<b>{text}" for text in TEXTS)]
    evaluation = session.evaluate(texts, [*theirs.argmax(-1)] * 2)
    html = evaluation._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html
    assert any("Accuracy" in each for each in texts_of(evaluation.plot()))
    report = session.report(tmp_path / "report.html", parity=False, evaluation=evaluation).read_text()
    assert f"counted from 0: {evaluation.changed[0]}, " in report
    assert not any(escape(text[:18]) in report or text[:18] in report for text in TEXTS)
    with pytest.raises(nb.Error, match="another step"):
        exported("bert")[1].report(tmp_path / "other.html", evaluation=evaluation)


def test_the_command_line_reads_a_csv_file(classifier, tmp_path, capsys):
    _, session, theirs, _ = classifier
    after, before = session.save(tmp_path / "after"), nb.Session(session.history[0].before).save(tmp_path / "before")
    rows = (
        f'{label};"{text.replace(chr(34), 2 * chr(34))}"'
        for text, label in zip(TEXTS, theirs.argmax(-1).tolist(), strict=True)
    )
    (tmp_path / "data.csv").write_text("\r\n".join(["Label;Text", *rows]), encoding="utf-8-sig")
    assert main(["evaluate", str(after), str(tmp_path / "data.csv"), "--reference", str(before)]) == 0
    assert "against 100.0% for the reference" in capsys.readouterr().out
    assert main(["evaluate", str(after), str(tmp_path / "none.csv"), "--reference", str(before)]) == 1
    assert "There is no file" in capsys.readouterr().err


def test_a_data_set_that_decodes_on_demand_is_never_held_whole():
    class Column:
        def __init__(self):
            self.alive, self.most = weakref.WeakValueDictionary(), 0

        def __len__(self):
            return 40

        def __getitem__(self, index):
            image = IMAGES[index % len(IMAGES)].copy()
            self.alive[id(image)], self.most = image, max(self.most, len(self.alive))
            return image

    column = Column()
    evaluation = exported("resnet")[1].evaluate(column, [0] * 40)
    assert (evaluation.count, evaluation.metrics["agreement"]) == (40, 1)
    assert column.most < 20


def test_a_plain_file_takes_rows_and_scalars_and_names_a_bad_array_before_the_run(tmp_path):
    inputs = "float[N, 72] x, float[N] gain, float bias"
    nodes = "axes = Constant<value_ints=[1]>()  g = Unsqueeze(gain, axes)  h = Mul(x, g)  y = Add(h, bias)"
    session = load_plain_file(tmp_path, nodes, {}, inputs)
    x, gain = np.eye(72, dtype=np.float32)[:9], np.ones(9, np.float32)
    rows = [{"x": row, "gain": each, "bias": 1.0} for row, each in zip(x, gain, strict=True)]
    for data in ({"x": x, "gain": gain, "bias": 1.0}, rows):
        assert session.evaluate(data, range(9)).metrics["accuracy"] == 1
    reports = []
    with progress.listening(reports.append), pytest.raises(nb.Error, match=r"Example 9 .* x has the shape \[1, 8\]"):
        session.evaluate([*rows, {**rows[0], "x": x[0, :8]}])
    assert not [each for each in reports if each.startswith("example")]


def test_parity_sees_a_lossy_step_that_moves_single_scores_and_keeps_their_sign():
    encoder, base = exported("bert")
    config = copy.deepcopy(encoder.config)
    config.num_labels = 1
    model = BertForSequenceClassification(config)
    session = nb.export(model, processor=base.processor)
    test_case = session.parity(TEXTS[:2]).test_case
    exhibit = test_case.exhibit({"logits": np.float32([[1], [9]])}, {"logits": np.float32([[9], [1]])})
    assert exhibit.harm == pytest.approx(1 - 18 / 82)
