import numpy as np
import pytest
import torch
from PIL import Image

import nbtools as nb
from nbtools.data.images import compute_image_features, load_images
from nbtools.generation.configs import Configs
from nbtools.models.common.tiny import build_byte_tokenizer
from tests.models import exported
from tests.phone_files import sideways_photo

GREY = np.random.default_rng(0).integers(0, 256, (12, 20), np.uint8)
RGB = np.stack([GREY] * 3, axis=-1)
# Black ink on a see-through ground, which looks like GREY on white.
INK = np.stack([0 * GREY] * 3 + [255 - GREY], axis=-1)


def seen(given):
    return np.asarray(
        compute_image_features(given, lambda images, **_: {"images": images}, "pixel_values")["images"][0]
    )


@pytest.mark.parametrize(
    "given",
    [
        GREY,
        GREY[..., None],
        RGB / 255,
        RGB.astype(float),
        torch.from_numpy(RGB).permute(2, 0, 1),
        INK,
        Image.fromarray(GREY),
        Image.fromarray(GREY).convert("P"),
        Image.fromarray(INK).convert("LA"),
        Image.fromarray(RGB).convert("CMYK"),
        Image.fromarray(GREY.astype(np.uint16) * 257),
    ],
)
def test_grey_alpha_and_other_forms_give_the_picture_that_a_person_sees(given):
    np.testing.assert_array_equal(seen(given), RGB)


def test_a_photo_that_is_stored_sideways_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "photo.png", exif=exif)
    np.testing.assert_array_equal(seen(tmp_path / "photo.png"), RGB)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "empty"),
        ("some words", "cannot be read as an image"),
        (__file__, "cannot be read as an image"),
        (np.zeros((1, 3, 16, 16)), "pixel_values="),
        (RGB / 128 - 1, "normalised them already"),
        (None, "An image is"),
    ],
)
def test_what_is_no_picture_is_named(given, message):
    with pytest.raises(nb.Error, match=message):
        seen(given)


@pytest.mark.parametrize("name", ["trocr", "pix2struct"])
def test_an_image_in_gives_the_text_of_transformers(name):
    model, session = exported(name)
    pictures, settings = (
        [Image.fromarray(RGB), Image.fromarray(255 - RGB[:, :9])],
        {"max_new_tokens": 8, "no_repeat_ngram_size": 1},
    )
    expected = model.generate(**session.processor(images=pictures, return_tensors="pt"), **settings)
    assert session.generate([INK, pictures[1]], **settings).sequences.tolist() == expected.tolist()


def test_a_checkpoint_that_names_no_processor_class_still_takes_images(tmp_path):
    model = nb.tiny("trocr")
    model.save_pretrained(tmp_path)
    for half in (model.nbtools_processor.image_processor, build_byte_tokenizer()):
        half.save_pretrained(tmp_path)
    export = nb.stepwise(tmp_path)
    configs = Configs(export.next().result.assets)
    assert configs.processor(images=[Image.fromarray(RGB)], return_tensors="pt").pixel_values.shape == (1, 3, 16, 16)
    assert configs.tokenizer.eos_token == "</s>"


def test_a_phones_heic_photo_is_read_upright(tmp_path):
    (image,) = load_images(sideways_photo(tmp_path / "IMG_1.HEIC"))
    assert image.size == (32, 64)
    assert [np.argmax(image.getpixel((16, y))) for y in (8, 56)] == [0, 2]
