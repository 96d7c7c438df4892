"""What is particular to CLIP, SAM and ViTPose."""

import numpy as np
import pytest
import torch

import nbtools as nb
from nbtools.data.samples import sample_images
from tests.forward import inputs_for, outputs_of
from tests.models import altered, assert_close, exported


def test_each_tower_of_clip_runs_alone():
    model, session = exported("clip", layout="split")
    inputs = inputs_for("clip", 4, 9)
    expected, images = outputs_of(model, inputs), inputs.pop("pixel_values")
    (texts,), (pictures,) = session.run(**inputs).values(), session.run(pixel_values=images).values()
    assert_close(texts, expected["text_embeds"])
    assert_close(pictures, expected["image_embeds"])
    assert_close(
        session.run(text_embeds=texts, image_embeds=pictures)["logits_per_image"], expected["logits_per_image"]
    )
    with pytest.raises(nb.Error, match="needs pixel_values"):
        exported("clip")[1].run(**inputs)


def test_clip_is_compared_on_images_and_captions():
    exhibit = exported("clip")[1].parity(sample_images()[0], text=["a ball", "a block", "a cat"]).exhibit
    assert (exhibit.rows, exhibit.columns) == (["a ball", "a block", "a cat"], ["image 0"])
    assert exhibit.actual.sum() == pytest.approx(1)


@pytest.mark.parametrize("options", [{}, {"layout": "split"}], ids=str)
@pytest.mark.parametrize("kinds", [["input_boxes"], ["input_points", "input_labels", "input_boxes"]], ids=str)
def test_sam_takes_boxes_with_or_without_points(options, kinds):
    model, session = exported("sam", **options)
    every = {**inputs_for("sam", 2, 2), "input_boxes": torch.linspace(0, 60, 24).reshape(2, 3, 4)}
    inputs = {name: every[name] for name in ("pixel_values", *kinds)}
    assert_close(session.run(**inputs)["pred_masks"], outputs_of(model, inputs)["pred_masks"])


def test_sam_embeds_once_and_segments_from_that():
    model, session = exported("sam", layout="split")
    inputs = dict(session.processor(sample_images()[0], input_points=[[[[95, 135]]]], return_tensors="pt"))
    expected = outputs_of(model, inputs)
    embedded = session.run(pixel_values=inputs.pop("pixel_values"))
    assert list(embedded) == ["image_embeddings"]
    assert_close(session.run(**embedded, **inputs)["pred_masks"], expected["pred_masks"])
    with pytest.raises(nb.Error, match="needs input_points or input_boxes"):
        session.run(**embedded)
    with pytest.raises(nb.Error, match="point_batch_size"):
        session.run(**embedded, **inputs, input_boxes=np.zeros((1, 2, 4)))
    with pytest.raises(nb.Error, match="multimask_output=False is not possible"):
        session.run(**embedded, **inputs, multimask_output=False)


def test_a_broken_sam_shows_in_its_masks():
    model, session = exported("sam")
    other = altered(model, "mask_decoder.upscale_conv2.weight", lambda weight: weight.flip(0))
    parity = session.parity(sample_images()[0], input_boxes=[[[40, 80, 150, 190]]], reference=other)
    assert parity.exhibit.harm > 0.1
    assert parity.exhibit.boxes.tolist() == [[8, 16, 30, 38]]
    assert "ONNX, with the differences in red" in [axes.get_title() for axes in parity.plot().axes]


def test_vitpose_takes_an_expert_for_each_row():
    session, inputs = exported("vitpose")[1], inputs_for("vitpose", 1, 1)
    first, last = (session.run(**{**inputs, "dataset_index": [index]})["heatmaps"] for index in (0, 2))
    assert np.abs(first - last).max() > 0.01
    assert session.parity(sample_images()[0], boxes=[[[10, 10, 99, 99], [150, 40, 90, 160]]], dataset_index=1).ok
    with pytest.raises(nb.Error, match="knows 0 to 2"):
        session.run(**{**inputs, "dataset_index": [3]})
    with pytest.raises(nb.Error, match="needs dataset_index"):
        session.run(pixel_values=inputs["pixel_values"])
