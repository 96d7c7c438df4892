"""Random searches, and what transformers makes of them."""

from collections import Counter
from functools import cache

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch

from nbtools.surgery import generation_op
from tests.models import exported, prompts_for


def searching(name, **settings):
    model, session = exported(name)
    session.apply(generation_op(**settings))
    return model, session


def outer(session):
    return session.bundle["model"]


def operator_of(session):
    (node,) = (node for node in outer(session).graph if node.domain == "com.microsoft")
    return node


def loaded(session):
    """The file in ONNX Runtime alone, with none of the checks of `generate`."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(ir.to_proto(outer(session)).SerializeToString(), options)


def feeds_for(runtime, **given):
    defaults = {"max_length": 12, "min_length": 0, "num_beams": 3, "num_return_sequences": 1}
    offered = {name: [value] for name, value in {**defaults, "length_penalty": 1, "repetition_penalty": 1}.items()}
    feeds = {port.name: offered.get(port.name) for port in runtime.get_inputs()} | given
    is_float = ("length_penalty", "repetition_penalty", "input_features")
    return {
        name: np.array(value, np.float32 if name in is_float else np.int32, ndmin=1) for name, value in feeds.items()
    }


def pytorch(model, inputs, **settings):
    tensors = {name: torch.as_tensor(value) for name, value in inputs.items()}
    return model.generate(**tensors, **settings, return_dict_in_generate=True, output_scores=True)


def ours(session, inputs, **settings):
    # With this Whisper too returns the whole sequence, as on the other side.
    return session.generate(**inputs, **settings, return_dict_in_generate=True)


@cache
def favourites(name):
    """The tokens that a tiny model likes best. As the end token, any of them ends many texts early."""
    model, _ = exported(name)
    found = pytorch(model, prompts_for(model, 4), max_new_tokens=6, no_repeat_ngram_size=1, suppress_tokens=[0])
    return [token for token, _ in Counter(found.sequences[:, -5:].ravel().tolist()).most_common(6)]


def fixed_settings(rng, name):
    """Those that are part of the file."""
    tokens = rng.permutation(favourites(name)).tolist()
    settings = {"eos_token_id": tokens[0], "no_repeat_ngram_size": int(rng.choice([0, 0, 1, 2, 3]))}
    settings["pad_token_id"] = int(rng.choice([0, tokens[0], tokens[1]]))
    if rng.random() < 0.3:
        settings["suppress_tokens"] = tokens[2:3]
    if rng.random() < 0.3 or name == "whisper":
        settings["begin_suppress_tokens"] = tokens[3:5]
    return settings


def call_settings(rng, beams):
    """Those that are inputs of the file."""
    settings = {"max_new_tokens": int(rng.integers(4, 12)), "min_new_tokens": int(rng.choice([0, 0, 2, 4]))}
    settings["repetition_penalty"] = float(rng.choice([1, 1, 0.8, 1.4]))
    if beams:
        settings["num_beams"] = count = int(rng.integers(2, 5))
        settings["num_return_sequences"] = int(rng.integers(1, count + 1))
    return settings


def some_prompts(rng, model, rows, tokens=()):
    """Padded, and with `tokens` strewn in."""
    inputs = {name: tensor.numpy().copy() for name, tensor in prompts_for(model, rows).items()}
    if "input_ids" not in inputs:
        return {name: rng.normal(size=array.shape).astype(np.float32) for name, array in inputs.items()}
    ids = rng.choice([*rng.integers(3, 250, 8), *tokens], inputs["input_ids"].shape)
    return {**inputs, "input_ids": ids * inputs["attention_mask"]}
