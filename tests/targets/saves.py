"""Tiny models after a few steps, saved for a target, with the tokens that another program has to find."""

import json
import re

import numpy as np
import torch

from nbtools import surgery as S
from nbtools.data.dummy_media import draw_prompts
from nbtools.targets.media import takes_several_items
from tests.models import batch, prompts_for
from tests.surgery.applicability import export_model

NEW_TOKENS = 10
STEPS = {
    "8 bits": S.quantize_weights(bits=8, int8_compute=False),
    "4 bits": S.quantize_weights(bits=4, int8_compute=False),
    "mixed": S.quantize_weights(bits=4, block_size=16, eight_bits="*.mlp"),
    "float16": S.to_float16(),
    "multi-head": S.multi_head_attention(),
    "shared": S.shared_buffer(),
    "shared 32": S.shared_buffer(max_length=32),
    "indirect": S.indirect_cache(),
    "masked": S.indirect_cache("DecoderMaskedMultiHeadAttention"),
    "static": S.static_cache(slots=3, max_length=48),
    "last token": S.last_token_logits(),
    "recurrence": S.fuse_recurrence(),
    "loop": S.generation_loop(),
    "operator": S.generation_op(),
    "fixed": S.fix_shapes(batch_size=2, max_length=8),
}


def prepare(case):
    """The model and its session for a case such as "llama, optimize, 8 bits"."""
    name, *steps = case.split(", ")
    model, session = export_model(name)
    for step in steps:
        assert session.optimize() if step == "optimize" else session.apply(STEPS[step]).matched
    return model, session


def make_job(model, session, folder, padded=True):
    """The job for a program of `programs/`, and its right answer: PyTorch's, or for a lossy model the session's."""
    inputs = prompts_for(model, rows=3) if padded else batch(3, 6)
    if session.bundle.lossy:
        sequences = session.generate(**inputs, max_new_tokens=NEW_TOKENS).sequences
    else:
        with torch.no_grad():
            sequences = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
    start = int(sequences[0][0]) if model.config.is_encoder_decoder else None
    lists = {name: each.tolist() for name, each in inputs.items()}
    job = {"folder": str(folder), "inputs": lists, "new": NEW_TOKENS, "start": start}
    return job, sequences[:, -NEW_TOKENS:].tolist()


def make_jobs(cases, parent, target):
    """Save each case, and return the jobs and their right answers, in order."""
    pairs = []
    for number, case in enumerate(cases):
        model, session = prepare(case)
        # genai pads on the right, where a convolution, a recurrence or a short window would read that padding.
        padded = target != "genai" or (session.bundle.cache.is_attention_only and "gpt_oss" not in case)
        pairs.append(make_job(model, session, session.save(parent / str(number), target=target), padded))
    return [job for job, _ in pairs], [tokens for _, tokens in pairs]


def up_to_the_end(rows, end=2):
    """Cut each row before its end token, or else its last. Programs differ in whether they force one, and keep it."""
    assert isinstance(rows, list), rows
    return [row[: row.index(end) if end in row else NEW_TOKENS - 1] for row in rows]


def read_program(folder):
    (program,) = re.findall(r"^```\w+\n(.*?)^```$", (folder / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    return program


def read_manifest(folder):
    return json.loads((folder / "nbtools.json").read_text())


def make_media_job(model, session, folder, target):
    """The job for one prompt with as many images or recordings as the programs take, and PyTorch's answer."""
    spec = session.bundle.text_spec
    media = spec.media
    arrays = draw_prompts(spec, [1 + takes_several_items(session.bundle, media)])
    if media.position_axes:
        arrays["input_ids"][0, np.argmax(arrays["input_ids"][0] == media.token_id) - 1] = (
            model.config.vision_start_token_id
        )
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    sequences = model.generate(**tensors, max_new_tokens=NEW_TOKENS, do_sample=False)
    fed = {name: arrays[name].astype(bool) if name == media.mask else arrays[name] for name in media.input_names}
    if target == "genai":
        fed["num_image_tokens"] = np.array([(arrays["input_ids"] == media.token_id).sum()])
    job = {
        "folder": str(folder),
        "inputs": {name: arrays[name].tolist() for name in ("input_ids", "attention_mask")},
        "media": {name: {"type": a.dtype.name, "shape": a.shape, "values": a.tolist()} for name, a in fed.items()},
    }
    return {**job, "new": NEW_TOKENS, "start": None}, arrays, sequences[:, -NEW_TOKENS:].tolist()
