"""The built-in texts, images and audio on which models are compared and calibrated.

The figures in the docs rest on these exact samples. Each `variant` gives different ones, so that a set can be held out.
"""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nbtools.data.passages import SENTENCES

FIRST_VERDICT_VARIANT = 1000
"""The variants from here on are kept for a lossy verdict, so that nothing is calibrated on them."""

# Default parity's prompts differ in length, so that one of them is padded.
PARITY_PROMPTS = ("The lighthouse keeper climbed the stairs, and saw", "Water boils at")

# The fp16 conversion looks for overflow on these.
CALIBRATION_TEXTS = (
    "translate English to German: The garden is lovely in spring.",
    'On 3 May, Dr. Okafor wrote: "Prices rose by 12%, and nobody knows why."\nIs that true?',
)

# The sensitivity analysis ranks modules on the first set, and checks a repair on the second. They share no topic.
RANKING_TEXTS = (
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

HELD_OUT_TEXTS = (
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
_SCENE_SIZE = (320, 240)
SCENE_POINTS = [[[[95, 135]], [[235, 130]]]]
"""Point prompts for segmenting one scene: one on the ball, and one on the block."""


def sample_sentences(variant: int = 0) -> list[str]:
    """Return four sentences of different lengths."""
    sentences = _SENTENCES if variant < FIRST_VERDICT_VARIANT else SENTENCES
    return [sentences[(variant * _PER_VARIANT + index) % len(sentences)] for index in range(_PER_VARIANT)]


def sample_images(variant: int = 0) -> list[Image.Image]:
    """Draw two images of a ball and a block on the ground."""
    rng = np.random.default_rng(variant)
    images = []
    for _ in range(2):
        sky, ground, ball, block = (tuple(colour) for colour in rng.integers(30, 256, (4, 3)).tolist())
        image = Image.new("RGB", _SCENE_SIZE, sky)
        shift = int(rng.integers(-15, 15))
        draw = ImageDraw.Draw(image)
        draw.rectangle((0, 170 + shift, *_SCENE_SIZE), ground)
        draw.ellipse((40 + shift, 80, 150 + shift, 190), ball)
        draw.rectangle((190, 60 + shift, 280, 200), block)
        images.append(image)
    return images


def sample_audio(rate: int, variant: int = 0) -> list[np.ndarray]:
    """Synthesize two rising tones of different lengths.

    They carry a little noise, because normalizing a pure tone's spectrum magnifies rounding errors.
    """
    rng = np.random.default_rng(variant)
    waveforms = []
    for seconds in (0.9, 0.6):
        time = np.arange(round(seconds * rate)) / rate
        pitch = rng.uniform(120, 240) + 900 * time
        waveforms.append(0.3 * np.sin(2 * np.pi * pitch * time) + rng.normal(0, 0.02, time.shape))
    return waveforms


def render_text(text: str) -> Image.Image:
    """Render `text` as a black-on-white image, for models that read text."""
    font = ImageFont.load_default(28)
    image = Image.new("RGB", (round(font.getlength(text)) + 20, 48), "white")
    ImageDraw.Draw(image).text((10, 6), text, "black", font)
    return image
