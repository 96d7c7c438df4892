"""A small foreign file that runs, with one SiLU to fuse, and a surgery of a user's own for it."""

import numpy as np
import onnx_ir as ir
from PIL import Image

from nbtools import surgery as S
from nbtools.graph import provenance


def silu_file(path, module="act"):
    model = ir.from_onnx_text("""
        <ir_version: 10, opset_import: ["": 21]>
        toy (float[batch, 2] x) => (float[batch, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
            [project] hidden = MatMul(x, w)
            [curve] gate = Sigmoid(hidden)
            [product] y = Mul(hidden, gate)
        }
    """)
    for node in model.graph:
        node.metadata_props[provenance.MODULE] = module
    ir.save(model, path)
    return path


def define_scale():
    @S.define
    def scale(draft, factor: float = 1.0, weight: str = "w"):
        """Multiply a weight.

        `factor` is what it is multiplied by.
        """
        if factor != 1:
            draft.set_weight(weight, draft.weight(weight) * np.float32(factor))

    return scale


def write_pictures(folder, count):
    """A folder with `count` random pictures for each of a tiny classifier's first two labels."""
    rng = np.random.default_rng(count)
    for label in ("LABEL_0", "LABEL_1"):
        (folder / label).mkdir(parents=True)
        for index in range(count):
            Image.fromarray(rng.integers(0, 256, (40, 48, 3), np.uint8)).save(folder / label / f"{index}.png")
