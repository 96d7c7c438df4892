"""Single files of the tiny models, run as a user would: by ONNX Runtime alone."""

from collections import Counter
from functools import cache

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from nbtools.surgery import generation_loop
from tests.models import exported, prompts_for

FORMS = {
    "greedy": {},
    "beams": {"num_beams": 3},
    "sampling": {"do_sample": True},
    "sampled beams": {"do_sample": True, "num_beams": 2},
}


@cache
def _step(name, form, options):
    return exported(name, **dict(options))[1].preview(generation_loop(**FORMS[form]))


def looped(name, form="greedy", **options):
    """A tiny model, and a fresh session on its single file."""
    model, session = exported(name, **options)
    session.apply(_step(name, form, tuple(options.items())))
    return model, session


class File:
    def __init__(self, source):
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        content = ir.to_proto(source.bundle["model"]).SerializeToString() if hasattr(source, "bundle") else source
        self.session = ort.InferenceSession(content, options)

    def __call__(self, **given):
        feeds = {name: self._array(name, value) for name, value in given.items()}
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, feeds), strict=True))

    @staticmethod
    def _array(name, value):
        if name == "early_stopping":
            return np.array({False: 0, True: 1, "never": 2}.get(value, value))
        if name.endswith(("eos_token_id", "suppress_tokens")):
            return np.array(value, np.int64).reshape(-1)
        return np.array(value, np.float32) if isinstance(value, float) else np.asarray(value)


@cache
def common_tokens(name):
    """What the model says most. As end tokens, these make sequences finish at all sorts of lengths."""
    model, _ = exported(name)
    inputs = prompts_for(model, 4)
    said = plainly(model, inputs, max_new_tokens=8, no_repeat_ngram_size=2).sequences[:, -8:]
    ranked = [token for token, _ in Counter(said.flatten().tolist()).most_common() if token > 9]
    return [*ranked, 10, 11, 12, 13, 14][:5]


def plainly(model, inputs, **settings):
    """transformers' result with its scores."""
    return model.generate(**inputs, **settings, **in_one_window(model), output_scores=True)


def in_one_window(model):
    """Keywords under which Whisper too returns the result of one search, with its prompt."""
    once = {"force_unique_generate_call": True} if model.config.model_type == "whisper" else {}
    return {**once, "return_dict_in_generate": True}


def random_settings(random, common, has_beams):
    """`common` are tokens that the model is likely to produce."""
    tokens = random.permutation(common).tolist()
    choices = {
        "eos_token_id": [tokens[0], tokens[0], tokens[:2], tokens[:3]],
        "repetition_penalty": [0.8, 1.3, 3.0],
        "no_repeat_ngram_size": [1, 2, 3],
        "min_length": [3, 9],
        "min_new_tokens": [0, 2, 4],
        "pad_token_id": [0, 5],
        "suppress_tokens": [tokens[3:4], tokens[3:5]],
        "begin_suppress_tokens": [tokens[:1], tokens[:4]],
        "forced_bos_token_id": [3],
        "forced_eos_token_id": [4, [4, 6]][: 1 if has_beams else 2],
    }
    settings = {name: _one_of(random, each) for name, each in choices.items() if random.random() < 0.35}
    settings.update(eos_token_id=_one_of(random, choices["eos_token_id"]), max_new_tokens=int(random.integers(3, 11)))
    if has_beams:
        beams = int(random.integers(2, 6))
        settings.update(
            num_beams=beams,
            num_return_sequences=int(random.integers(1, beams + 1)),
            length_penalty=_one_of(random, [-1.0, 0.0, 0.6, 1.0, 2.0]),
            early_stopping=_one_of(random, [False, True, "never"]),
        )
    return settings


def _one_of(random, choices):
    return choices[random.integers(len(choices))]


def assert_same_search(found, expected, note=""):
    """`found` are the outputs of a file, or the fields of a `Generation`."""
    np.testing.assert_array_equal(found.get("prefixed_sequences", found["sequences"]), expected.sequences, note)
    if "sequences_scores" in expected:
        np.testing.assert_allclose(found["sequences_scores"], expected.sequences_scores, 1e-4, 1e-4, err_msg=note)
        np.testing.assert_array_equal(found["beam_indices"].shape, expected.beam_indices.shape, note)
