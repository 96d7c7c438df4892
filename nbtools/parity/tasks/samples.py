"""Texts, pictures and sounds to compare on. Each `variant` gives others, so that one set can be held out."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_SENTENCES = (
    "The lighthouse keeper climbed the stairs.",
    "A man went up the tower to light the lamp.",
    "Water boils at a hundred degrees.",
    "Bread needs time.",
    "The last train leaves shortly after midnight.",
    "We missed our connection and slept at the station.",
    "Tomatoes grow best in full sun.",
    "She laughed.",
)
_PER_VARIANT = 4
_SCENE = (320, 240)


def sentences(variant: int = 0) -> list[str]:
    return [_SENTENCES[(variant * _PER_VARIANT + index) % len(_SENTENCES)] for index in range(_PER_VARIANT)]


def scenes(variant: int = 0) -> list[Image.Image]:
    """Two pictures of a ball and a block on the ground."""
    random, pictures = np.random.default_rng(variant), []
    for _ in range(2):
        sky, ground, ball, block = (tuple(colour) for colour in random.integers(30, 256, (4, 3)).tolist())
        picture, shift = Image.new("RGB", _SCENE, sky), int(random.integers(-15, 15))
        draw = ImageDraw.Draw(picture)
        draw.rectangle((0, 170 + shift, *_SCENE), ground)
        draw.ellipse((40 + shift, 80, 150 + shift, 190), ball)
        draw.rectangle((190, 60 + shift, 280, 200), block)
        pictures.append(picture)
    return pictures


def sweeps(rate: int, variant: int = 0) -> list[np.ndarray]:
    """Two rising tones of different lengths. A little noise keeps a normalised pure tone from magnifying rounding."""
    random, sounds = np.random.default_rng(variant), []
    for seconds in (0.9, 0.6):
        time = np.arange(round(seconds * rate)) / rate
        pitch = random.uniform(120, 240) + 900 * time
        sounds.append(0.3 * np.sin(2 * np.pi * pitch * time) + random.normal(0, 0.02, time.shape))
    return sounds


def picture_of(text: str) -> Image.Image:
    font = ImageFont.load_default(28)
    picture = Image.new("RGB", (round(font.getlength(text)) + 20, 48), "white")
    ImageDraw.Draw(picture).text((10, 6), text, "black", font)
    return picture
