"""Greedy search for a padded batch in onnxruntime-genai."""

import numpy as np
import onnxruntime_genai as og
from jobs import answer_jobs


def generate(folder, inputs, new, start, media=None):
    # genai wants the padding on the right.
    rows = [
        np.roll(ids, -mask.count(0)) for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    ]
    model, prompts = og.Model(folder), np.array(rows, np.int32)
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=prompts.shape[1] + new, batch_size=len(prompts))
    generator = og.Generator(model, params)
    # genai does not copy them, so they have to outlive the prefill.
    arrays = {name: np.array(each["values"], each["type"]) for name, each in (media or {}).items()}
    for name, array in arrays.items():
        generator.set_model_input(name, array)
    generator.append_tokens(prompts)
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(row)[prompts.shape[1] :].tolist() for row in range(len(prompts))]


answer_jobs(generate)
