"""Photos and recordings in the formats that phones and browsers write."""

import av
import numpy as np
import pillow_heif
from PIL import Image

_TURNED_RIGHT = 6


def sideways_photo(file):
    """A photo that is 32 by 64 once its tag has turned it upright, and then red above blue."""
    stored = Image.new("RGB", (64, 32), "blue")
    stored.paste("red", (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = _TURNED_RIGHT
    if str(file).lower().endswith(".heic"):
        pillow_heif.from_pillow(stored).save(file, exif=exif.tobytes())
    else:
        stored.save(file, exif=exif)
    return file


def recording(file, samples, rate=48_000):
    """Encode mono samples as stereo AAC in M4A, or as Opus in WebM."""
    with av.open(str(file), "w") as container:
        stream = container.add_stream("aac" if str(file).endswith(".m4a") else "libopus", rate=rate)
        frame = av.AudioFrame.from_ndarray(np.stack([samples] * 2).astype(np.float32), format="fltp", layout="stereo")
        frame.sample_rate = rate
        for packet in [*stream.encode(frame), *stream.encode(None)]:
            container.mux(packet)
    return file
