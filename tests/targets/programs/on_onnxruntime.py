"""Greedy search for a padded batch on ONNX Runtime alone, feeding the graphs by the names of their inputs."""

from pathlib import Path

import numpy as np
import onnxruntime as ort
from jobs import answer_jobs

DTYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(int32)": np.int32, "tensor(bool)": bool}


def run(session, values):
    feeds = {each.name: np.array(values[each.name], DTYPES[each.type]) for each in session.get_inputs()}
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, feeds), strict=True))


def as_pasts(outputs):
    return {name.replace("present", "past_key_values"): array for name, array in outputs.items()}


def generate(folder, inputs, new, start):
    sessions = {file.name.split("_")[0]: ort.InferenceSession(file) for file in Path(folder).glob("*.onnx")}
    decoder, values = sessions.get("decoder") or sessions["model.onnx"], {"logits_to_keep": [1]}
    if start is None:
        tokens, mask = np.array(inputs["input_ids"]), np.array(inputs["attention_mask"])
    else:
        encoded = run(sessions["encoder"], inputs)
        values |= as_pasts(encoded) | {"encoder_hidden_states": encoded["last_hidden_state"]}
        values["encoder_attention_mask"] = inputs.get("attention_mask")
        mask = np.ones((len(encoded["last_hidden_state"]), 1), int)
        tokens = mask * start
    is_shared = any(each.name == "past_sequence_length" for each in decoder.get_inputs())
    for each in decoder.get_inputs():
        if each.name.startswith("past_key_values") and each.name not in values:
            length = is_shared * (mask.shape[1] + new)
            values[each.name] = np.zeros([len(mask), *(n if isinstance(n, int) else length for n in each.shape[1:])])
    found = []
    for step in range(new):
        values |= {"input_ids": tokens, "attention_mask": mask, "decoder_attention_mask": mask}
        values["position_ids"] = ((mask.cumsum(1) - 1) * mask)[:, -tokens.shape[1] :]
        values |= {"past_sequence_length": [mask.shape[1] - tokens.shape[1]], "use_cache_branch": [step > 0]}
        outputs = run(decoder, values)
        assert np.isfinite(outputs["logits"]).all()
        values |= as_pasts(outputs)
        tokens, mask = outputs["logits"][:, -1:].argmax(-1), np.pad(mask, ((0, 0), (0, 1)), constant_values=1)
        found.append(tokens)
    return np.concatenate(found, axis=1).tolist()


answer_jobs(generate)
