"""Small versions of a user's images and recordings, in formats that every browser shows."""

from __future__ import annotations

from base64 import b64encode
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
import soundfile
import soxr
from PIL import Image

from nbtools.base.errors import Error, explain_errors
from nbtools.data.audio import decode_audio
from nbtools.data.images import open_image_file, to_rgb

FileKind = Literal["image", "audio", "array"]

_THUMBNAIL_SIZE = (192, 192)
_CLIP_RATE = 22_050
_MAX_CLIP_MINUTES = 5
_ADVICE = {
    "image": "Take a JPEG, PNG, HEIC or WebP file.",
    "audio": "Take a WAV, FLAC, OGG, MP3, M4A or WebM file.",
    "array": "Write it with np.save.",
}


@dataclass(frozen=True)
class FilePreview:
    """A few words about a file, and its thumbnail or its sound as a data URL. An array has only the words."""

    caption: str
    url: str = ""


def build_preview(path: Path, kind: FileKind) -> FilePreview:
    """Decode a file as the model's processor will. Raises an `Error` if it is not of that kind."""
    with explain_errors(f"{path.name} cannot be read", _ADVICE[kind]):
        # Opening a pipe would wait for ever.
        if not path.is_file():
            raise Error(f"There is no file {str(path)!r:.200} on the kernel's machine.")
        if not path.stat().st_size:
            raise ValueError("It is empty")
        if kind == "array":
            array = np.lib.format.open_memmap(path, "r")
            return FilePreview(f"{array.dtype} {list(array.shape)}")
        with path.open("rb") as file:
            return _preview_image(file) if kind == "image" else _preview_audio(file)


def _preview_image(file: BinaryIO) -> FilePreview:
    image = open_image_file(file)
    sides = sorted(image.size)
    # A JPEG then decodes at a fraction of its size.
    image.draft("RGB", _THUMBNAIL_SIZE)
    image.load()
    upright = to_rgb(image)
    width, height = sides if upright.width < upright.height else sides[::-1]
    return FilePreview(f"{width} x {height}", to_data_url(encode_thumbnail(upright, _THUMBNAIL_SIZE), "image/jpeg"))


def _preview_audio(file: BinaryIO) -> FilePreview:
    samples, rate = decode_audio(file, 60 * _MAX_CLIP_MINUTES)
    if not samples.size:
        raise ValueError("It holds no sound")
    mono, clip = np.nan_to_num(samples.reshape(len(samples), -1).mean(axis=1)), BytesIO()
    soundfile.write(clip, soxr.resample(mono, rate, _CLIP_RATE).clip(-1, 1), _CLIP_RATE, format="MP3")
    is_cut = len(mono) >= 60 * _MAX_CLIP_MINUTES * rate
    length = f"The player has its first {_MAX_CLIP_MINUTES} minutes" if is_cut else f"{len(mono) / rate:.1f} s"
    return FilePreview(length, to_data_url(clip.getvalue(), "audio/mpeg"))


def encode_thumbnail(image: Image.Image, size: tuple[int, int]) -> bytes:
    """Encode an RGB image as a JPEG that fits in `size`."""
    small, file = image.copy(), BytesIO()
    small.thumbnail(size)
    small.save(file, "JPEG", quality=90)
    return file.getvalue()


def to_data_url(data: bytes, mime_type: str) -> str:
    return f"data:{mime_type};base64,{b64encode(data).decode()}"
