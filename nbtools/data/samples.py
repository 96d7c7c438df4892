"""Plain English in several registers, written for measuring what a lossy step costs. The two sets share no topic.

Texts, pictures and sounds to compare on. Each `variant` gives others, so that one set can be held out.
"""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageDraw, ImageFont

CALIBRATION_TEXTS = (
    "translate English to German: The garden is lovely in spring.",
    'On 3 May, Dr. Okafor wrote: "Prices rose by 12%, and nobody knows why."\nIs that true?',
)

RANKING = (
    "The ferry left the harbour an hour late, and by the time it reached open water the wind had turned to the north. "
    "Most of the passengers went below. A few stayed on deck to watch the lights of the town disappear behind the "
    "headland, and one of them, a girl of about ten, kept asking her father how deep the sea was.",
    "To make the dough, mix 500 grams of flour with a teaspoon of salt and enough warm water to bring it together. "
    "Knead it for ten minutes, cover the bowl with a cloth, and leave it until it has doubled in size. If the kitchen "
    "is cold, this can take most of the afternoon, so start early.",
    "The city council voted on Tuesday to close two bridges for repairs, after engineers found cracks in the concrete. "
    '"We know that this will be hard on local businesses," the mayor said, "but safety has to come first." The work '
    "is expected to cost $14 million and to last until the end of next year.",
    "A database keeps an index so that it does not have to read every row to answer a query. The index costs disk "
    "space, and it makes each write a little slower, because it must be updated too. Whether it is worth having "
    "depends on how often the table is read, and on how many rows a typical query returns.",
)

HELD_OUT = (
    "Bees find their way home by the position of the sun, even when it is hidden by clouds. A worker that has found a "
    "good patch of flowers returns to the hive and performs a dance, from which the others learn both the direction "
    "and the distance. Scientists did not understand this until the middle of the twentieth century.",
    "Dear Anna, thank you for the parcel, which arrived on Friday. The boots fit perfectly! I am sorry that I have not "
    "written sooner, but we have been busy with the move, and half of our things are still in boxes. Will you be able "
    "to visit in the spring? There is a spare room now.",
    "The home side led 2-0 at half time and seemed to have the game won. Then their captain was sent off, the rain "
    "came down, and the visitors scored three times in the last twenty minutes. It was their first away victory of "
    "the season, and it lifts them out of the bottom three.",
    "When a central bank raises interest rates, borrowing becomes more expensive, and households tend to spend less. "
    "Prices respond slowly, often after a year or more. For that reason the bank has to act on forecasts rather than "
    "on today's figures, and it is sometimes blamed for doing too much, too late.",
)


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
