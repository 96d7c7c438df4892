"""Read the outputs of a model of one pass as an answer for each input. Their names and shapes say what they are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image
from scipy.special import expit

from nbtools.base.wording import format_count
from nbtools.data.inputs import Arrays
from nbtools.data.metrics import softmax
from nbtools.data.processors import find_image_processor
from nbtools.parity.forward.case import ForwardCase
from nbtools.parity.forward.embeddings import EMBEDDING, Similarities
from nbtools.parity.forward.general import GeneralCase, Labels, Scores
from nbtools.parity.forward.naming import name_inputs
from nbtools.parity.forward.transcripts import Transcripts
from nbtools.tasks.prediction import Answer, Prediction, rank_scores

_EMBEDDINGS = (EMBEDDING, "embeddings", "text_embeds", "image_embeds", "pooler_output", "last_hidden_state")
_NEIGHBOURS = 3
_PICTURE_SIZE = (192, 192)
# These two are the defaults of transformers' pipelines.
_MIN_DETECTION_SCORE = 0.5
_MAX_ANSWER_TOKENS = 15


def read_prediction(test_case: ForwardCase, outputs: Arrays) -> Prediction:
    """Read `outputs`, which the graphs gave for `test_case`."""
    answers, measure = _read_answers(test_case, outputs)
    pictures = _restore_pictures(test_case)
    if len(pictures) == len(answers):
        answers = [replace(answer, picture=picture) for answer, picture in zip(answers, pictures, strict=True)]
    return Prediction(outputs, answers, measure, "These are built-in samples." * test_case.is_built_in)


def _read_answers(test_case: ForwardCase, outputs: Arrays) -> tuple[list[Answer], str]:
    """Return the answers, and what their scores are."""
    logits = None if "embeddings" in outputs else outputs.get("logits")
    if logits is not None and "pred_boxes" in outputs:
        return list(_read_detections(test_case, logits, outputs["pred_boxes"])), "Score"
    if logits is not None and logits.ndim == 4:
        return list(_read_segments(test_case, logits)), "Share of the image"
    if {"pred_masks", "iou_scores"} <= outputs.keys():
        return list(_read_masks(test_case, outputs["pred_masks"], outputs["iou_scores"])), "Predicted IoU"
    if "heatmaps" in outputs:
        return list(_read_keypoints(test_case, outputs["heatmaps"])), "Score"
    if "predicted_depth" in outputs:
        return list(_read_depths(test_case, outputs["predicted_depth"])), ""
    if "logits_per_image" in outputs:
        return list(_read_matches(test_case, outputs["logits_per_image"])), "Probability"
    if isinstance(test_case, GeneralCase) and {"start_logits", "end_logits"} <= outputs.keys():
        return list(_read_spans(test_case, outputs["start_logits"], outputs["end_logits"])), "Probability"
    if logits is None and (name := next((each for each in _EMBEDDINGS if each in outputs), None)):
        return list(_read_embeddings(test_case, name, outputs[name])), "Cosine"
    match test_case.exhibit(outputs, outputs):
        case Transcripts(inputs=inputs, actual=texts):
            return [Answer(*each) for each in zip(inputs, texts, strict=True)], ""
        case Scores(inputs=inputs, actual=scores):
            return [Answer(name, f"{score:.4f}") for name, score in zip(inputs, scores, strict=True)], ""
        case Labels() if logits is not None and logits.ndim == 3 and isinstance(test_case, GeneralCase):
            return list(_read_tokens(test_case, logits)), "Probability"
        case Labels(rankings=rankings):
            ranked = [Answer(each.input, scores=list(zip(each.labels, each.actual, strict=True))) for each in rankings]
            return ranked, "Probability"
    return [], ""


def _name_rows(test_case: ForwardCase, array: np.ndarray, noun: str | None = None) -> Iterator[tuple[str, np.ndarray]]:
    return zip(name_inputs(test_case, len(array), noun), array, strict=True)


def _name_class(test_case: ForwardCase, index: int) -> str:
    return test_case.configs.labels.get(index, str(index))


def _read_tokens(test_case: GeneralCase, logits: np.ndarray) -> Iterator[Answer]:
    """Fill in each mask token if the logits are over the vocabulary, and else list the labelled spans."""
    tokenizer, token_ids = test_case.configs.tokenizer, test_case.feeds[0].get("input_ids")
    if tokenizer is None or token_ids is None or token_ids.shape != logits.shape[:2]:
        yield from _read_frames(test_case, logits)
        return
    is_vocabulary = len(test_case.configs.labels) != logits.shape[-1] >= len(tokenizer)
    for row, (name, own) in enumerate(_name_rows(test_case, logits)):
        positions, ids = test_case.list_tokens(row, logits.shape[:2])[0], token_ids[row]
        if not is_vocabulary:
            yield _read_entities(test_case, name, ids[positions].tolist(), softmax(own[positions]))
        elif tokenizer.mask_token is None:
            ranked = rank_scores(softmax(own[positions[-1]]))
            yield Answer(name, "At the last token:", [(tokenizer.decode([at]), score) for at, score in ranked])
        else:
            masked = [position for position in positions if ids[position] == tokenizer.mask_token_id]
            scores = [
                (f"mask {number}: " * (len(masked) > 1) + tokenizer.decode([token]).strip(), score)
                for number, position in enumerate(masked, 1)
                for token, score in rank_scores(softmax(own[position]))
            ]
            yield Answer(name, "" if masked else f"Write {tokenizer.mask_token} where a word is missing.", scores)


def _read_entities(test_case: ForwardCase, name: str, token_ids: list[int], probabilities: np.ndarray) -> Answer:
    """Join the tokens of a word, which takes its first token's label, and then the words of an entity."""
    tokenizer = test_case.configs.tokenizer
    special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    spans: list[tuple[str, list[int], list[float]]] = []
    for token, own in zip(token_ids, probabilities, strict=True):
        label = "O" if token in special else _name_class(test_case, int(own.argmax()))
        entity = label[2:] if label.startswith(("B-", "I-")) else label
        if spans and token not in special and _continues_word(test_case, spans[-1][1][-1], token):
            spans[-1][1].append(token)
        elif spans and label.startswith("I-") and spans[-1][0] == entity:
            spans[-1][1].append(token)
            spans[-1][2].append(own.max())
        else:
            spans.append((entity, [token], [own.max()]))
    scores = [
        (f"{tokenizer.decode(ids).strip()}: {entity}", float(np.mean(each)))
        for entity, ids, each in spans
        if entity != "O"
    ]
    return Answer(name, "" if scores else "No token has a label other than O.", scores)


def _continues_word(test_case: ForwardCase, previous: int, token: int) -> bool:
    """Whether no space and no punctuation parts two tokens. In scripts without case, words need no spaces."""
    decode = test_case.configs.tokenizer.decode
    start = len(decode([previous]))
    joint = decode([previous, token])[max(0, start - 1) : start + 1]
    return len(joint) == 2 and all(each.isdigit() or each.lower() != each.upper() for each in joint)


def _read_frames(test_case: GeneralCase, logits: np.ndarray) -> Iterator[Answer]:
    """List the runs of frames, or of tokens that cannot be decoded, that share a label."""
    for row, (name, own) in enumerate(_name_rows(test_case, logits)):
        positions = test_case.list_tokens(row, logits.shape[:2])[0]
        probabilities = softmax(own[positions])
        best, scores = probabilities.argmax(axis=-1), []
        for run in np.split(np.arange(len(best)), np.flatnonzero(np.diff(best)) + 1):
            place = f"{positions[run[0]]}" + f" to {positions[run[-1]]}" * (len(run) > 1)
            label = _name_class(test_case, int(best[run[0]]))
            scores.append((f"{place}: {label}", float(probabilities[run].max(axis=-1).mean())))
        yield Answer(name, "By position:", scores)


def _read_spans(test_case: GeneralCase, starts: np.ndarray, ends: np.ndarray) -> Iterator[Answer]:
    """Find the likeliest span of each context. Without one, as for token ids, any span of the input will do."""
    tokenizer, token_ids = test_case.configs.tokenizer, test_case.feeds[0]["input_ids"]
    for row, (name, _) in enumerate(_name_rows(test_case, starts)):
        positions, encoded = test_case.list_tokens(row, starts.shape)[0], None
        if test_case.pairs and tokenizer.is_fast:
            encoded = tokenizer(*test_case.pairs[row], return_offsets_mapping=True)
            positions = np.array([at for at, part in enumerate(encoded.sequence_ids()) if part == 1] or positions)
        joint = np.outer(softmax(starts[row, positions]), softmax(ends[row, positions]))
        joint = np.tril(np.triu(joint), _MAX_ANSWER_TOKENS - 1)
        first, last = positions[list(np.unravel_index(joint.argmax(), joint.shape))].tolist()
        if encoded is not None:
            offsets = encoded["offset_mapping"]
            span = test_case.pairs[row][1][offsets[first][0] : offsets[last][1]]
        else:
            span = tokenizer.decode(token_ids[row, first : last + 1]) if tokenizer else f"tokens {first} to {last}"
        yield Answer(name, scores=[(span.strip(), float(joint.max()))])


def _read_embeddings(test_case: ForwardCase, name: str, output: np.ndarray) -> Iterator[Answer]:
    """List each input's nearest neighbours among the others. A vector for each token is averaged first."""
    pooled = output
    if output.ndim == 3:
        mask = next((each for each in test_case.masks if each.shape == output.shape[:2]), np.ones(output.shape[:2]))
        pooled = output.mean(axis=1, where=mask[..., None] == 1)
    exhibit = test_case.exhibit({name: pooled}, {name: pooled})
    assert isinstance(exhibit, Similarities)
    text = f"A vector of {format_count(pooled[0].size, 'number')}: {'the mean of ' * (output.ndim == 3)}{name}."
    for row, (own, cosines) in enumerate(zip(exhibit.rows, exhibit.actual, strict=True)):
        others = [(exhibit.rows[at], cosine) for at, cosine in rank_scores(cosines, _NEIGHBOURS + 1) if at != row]
        yield Answer(own, text + " The nearest inputs:" * bool(others), others[:_NEIGHBOURS])


def _read_matches(test_case: ForwardCase, logits: np.ndarray) -> Iterator[Answer]:
    tokenizer, token_ids = test_case.configs.tokenizer, test_case.feeds[0].get("input_ids")
    texts: Sequence[str] = [f"text {column}" for column in range(logits.shape[1])]
    if tokenizer is not None and token_ids is not None:
        texts = tokenizer.batch_decode(token_ids, skip_special_tokens=True)
    for name, own in _name_rows(test_case, logits, "image"):
        yield Answer(name, scores=[(texts[column], score) for column, score in rank_scores(softmax(own))])


def _read_detections(test_case: ForwardCase, logits: np.ndarray, boxes: np.ndarray) -> Iterator[Answer]:
    """DETR has a softmax whose last class is "no object", and its successors have a sigmoid for each class."""
    has_no_object = logits.shape[-1] == test_case.configs.model.num_labels + 1
    for (name, own), centres in zip(_name_rows(test_case, logits, "image"), boxes, strict=True):
        scores = softmax(own)[:, :-1] if has_no_object else expit(own)
        found = [each for each in rank_scores(scores.max(axis=-1), len(scores)) if each[1] > _MIN_DETECTION_SCORE]
        yield Answer(
            name,
            "" if found else f"No object has a score above {_MIN_DETECTION_SCORE}.",
            [(_name_class(test_case, int(scores[query].argmax())), score) for query, score in found],
            boxes=[
                (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
                for x, y, width, height in centres[[query for query, _ in found]].tolist()
            ],
        )


def _read_segments(test_case: ForwardCase, logits: np.ndarray) -> Iterator[Answer]:
    for name, own in _name_rows(test_case, logits, "image"):
        classes = own.argmax(axis=0)
        shares = rank_scores(np.bincount(classes.ravel()) / classes.size)
        yield Answer(name, scores=[(_name_class(test_case, at), each) for at, each in shares if each], overlay=classes)


def _read_masks(test_case: ForwardCase, masks: np.ndarray, ratings: np.ndarray) -> Iterator[Answer]:
    """Take the mask that the model rates best for each prompt."""
    for (name, own), rated in zip(_name_rows(test_case, masks, "image"), ratings, strict=True):
        best = own[np.arange(len(own)), rated.argmax(axis=-1)] > 0
        scores = zip((f"a mask over {mask.mean():.0%}" for mask in best), rated.max(axis=-1).tolist(), strict=True)
        yield Answer(name, scores=list(scores), overlay=best.any(axis=0))


def _read_keypoints(test_case: ForwardCase, heatmaps: np.ndarray) -> Iterator[Answer]:
    for name, own in _name_rows(test_case, heatmaps, "crop"):
        scores = [(_name_class(test_case, index), float(each.max())) for index, each in enumerate(own)]
        yield Answer(name, scores=scores, overlay=own.max(axis=0))


def _read_depths(test_case: ForwardCase, depths: np.ndarray) -> Iterator[Answer]:
    for name, own in _name_rows(test_case, depths, "image"):
        yield Answer(name, f"Depths from {own.min():.3g} (dark) to {own.max():.3g} (bright).", overlay=own.squeeze())


def _restore_pictures(test_case: ForwardCase) -> list[np.ndarray]:
    """Undo the processor's normalisation and its padding of the batch, and make each image small."""
    feeds, processor = test_case.feeds[0], find_image_processor(test_case.configs.processor)
    pixels = feeds.get("pixel_values")
    if len(test_case.feeds) > 1 or processor is None or pixels is None or pixels.ndim != 4 or pixels.shape[1] != 3:
        return []
    is_normalised = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if is_normalised else (0, 1)
    pictures = []
    for row, image in enumerate(pixels.transpose(0, 2, 3, 1)):
        if (mask := feeds.get("pixel_mask")) is not None and mask.shape[1:] == image.shape[:2]:
            image = image[: int(mask[row].sum(axis=0).max()), : int(mask[row].sum(axis=1).max())]
        values = image * np.asarray(std) + np.asarray(mean)
        picture = Image.fromarray((255 * values / max(1, values.max())).clip(0).round().astype(np.uint8))
        picture.thumbnail(_PICTURE_SIZE)
        pictures.append(np.asarray(picture))
    return pictures
