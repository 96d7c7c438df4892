"""ResNet-50 in static int8 beside ONNX Runtime's own `quantize_static`, on the same pictures: size, quality, speed.

`python -m benchmarks.static FOLDER` uses your own pictures, of which every third calibrates and the rest are held out.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime import quantization
from PIL import Image

import nbtools as nb
from benchmarks.common import THREADS, Spread, alternate, print_table, seconds
from nbtools import surgery as S
from nbtools.data.datasets import read_dataset
from nbtools.data.metrics import kl_divergence

MODEL = "microsoft/resnet-50"
FLOAT, OURS = "float32", "nbtools"
UINT8 = {"activation_type": quantization.QuantType.QUInt8}
PEERS = {"ONNX Runtime": {}, "ONNX Runtime, uint8, `reduce_range`": {**UINT8, "reduce_range": True}}
"""Options besides QDQ and per channel: the defaults, and what its manual advises for a CPU without VNNI."""

# Photographs that ship in scikit-image, scikit-learn and matplotlib.
SKIMAGE, SKLEARN, MATPLOTLIB = "skimage/data", "sklearn/datasets/images", "matplotlib/mpl-data/sample_data"
CALIBRATION_PHOTOS = [
    *(f"{SKIMAGE}/{name}" for name in ("astronaut.png", "coffee.png", "grass.png", "coins.png")),
    f"{SKLEARN}/china.jpg",
    f"{SKIMAGE}/ihc.png",
]
HELD_OUT_PHOTOS = [
    *(f"{SKIMAGE}/{name}" for name in ("chelsea.png", "motorcycle_left.png", "rocket.jpg", "camera.png", "brick.png")),
    *(f"{SKIMAGE}/gravel.png", f"{SKLEARN}/flower.jpg", f"{MATPLOTLIB}/grace_hopper.jpg"),
]
RUNS_PER_ROUND = 20


def crop_photos(photos: Sequence[str], crops_each: int) -> Iterator[Image.Image]:
    """Yield seeded square crops of each photograph, from half its shorter side to all of it."""
    rng = np.random.default_rng(0)
    for photo in photos:
        package, _, path = photo.partition("/")
        image = Image.open(str(files(package) / path)).convert("RGB")
        for _ in range(crops_each):
            side = int(min(image.size) * rng.uniform(0.5, 1))
            left, top = (int(rng.integers(size - side + 1)) for size in image.size)
            yield image.crop((left, top, left + side, top + side))


def load_pictures(folder: Path | None) -> tuple[list[Image.Image], list[Image.Image]]:
    """Return the pictures to calibrate on, and the held-out ones."""
    if folder is None:
        return list(crop_photos(CALIBRATION_PHOTOS, 8)), list(crop_photos(HELD_OUT_PHOTOS, 16))
    pictures = [Image.open(path).convert("RGB") for path in read_dataset(folder, "image").examples]
    return pictures[::3], [picture for index, picture in enumerate(pictures) if index % 3]


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Sequence[dict[str, np.ndarray]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def write_files(session: nb.Session, calibration: list[dict[str, np.ndarray]], work: Path) -> dict[str, Path]:
    """Save the folded float32 graph, and each tool's quantization of it, in a folder of its own."""
    paths = {name: work / str(index) / "model.onnx" for index, name in enumerate((FLOAT, OURS, *PEERS))}
    for path in paths.values():
        path.parent.mkdir()
    session.apply(S.fold_batch_norms())
    session.save(paths[FLOAT])
    session.apply(S.quantize_static(calibration=calibration))
    session.save(paths[OURS])
    for name, options in PEERS.items():
        quantization.quantize_static(paths[FLOAT], paths[name], _Reader(calibration), per_channel=True, **options)
    return paths


def run(rounds: int, folder: Path | None = None, model: str = MODEL) -> None:
    session = nb.load(model) if Path(model).exists() else nb.export(model)
    calibration, held_out = (
        [dict(session.processor(picture, return_tensors="np")) for picture in pictures]
        for pictures in load_pictures(folder)
    )
    options = ort.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Threads that spin after one tool's turn would slow down the next tool.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as work:
        paths = write_files(session, calibration, Path(work))
        sizes = {name: sum(file.stat().st_size for file in path.parent.iterdir()) for name, path in paths.items()}
        runtimes = {name: ort.InferenceSession(path, options) for name, path in paths.items()}
    logits = {name: np.concatenate([each.run(None, x)[0] for x in held_out]) for name, each in runtimes.items()}

    def time_one_picture(runtime: ort.InferenceSession) -> float:
        return float(np.median([seconds(partial(runtime.run, None, held_out[0])) for _ in range(RUNS_PER_ROUND)]))

    results = alternate({name: partial(time_one_picture, each) for name, each in runtimes.items()}, rounds)
    times = {name: Spread(each) for name, each in results.items()}
    print(f"{len(calibration)} pictures calibrate, and {len(held_out)} are held out.\n")
    print_table(
        ["ResNet-50", "MB", "Of float32", "KL", "Top-1 agreement", "ms a picture", "Time / ours"],
        (
            [
                name,
                f"{sizes[name] / 1e6:.1f}",
                f"{sizes[name] / sizes[FLOAT]:.1%}",
                f"{kl_divergence(logits[FLOAT], logits[name]).mean():.3f}",
                f"{(logits[name].argmax(-1) == logits[FLOAT].argmax(-1)).mean():.1%}",
                f"{times[name].median * 1e3:.1f}",
                times[name] / times[OURS],
            ]
            for name in paths
        ),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.static", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="your pictures; by default, crops of 14 photographs")
    parser.add_argument("--model", default=MODEL, help="a hub id, or a folder that nbtools saved")
    parser.add_argument("--rounds", type=int, default=3, help="how often each file is timed")
    run(**vars(parser.parse_args()))
