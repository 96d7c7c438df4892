"""Greedy search for a padded batch in optimum-onnx."""

import json
import sys

import torch
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSeq2SeqLM


def generate(folder, inputs, new, start):
    model = (ORTModelForCausalLM if start is None else ORTModelForSeq2SeqLM).from_pretrained(folder)
    tensors = {name: torch.tensor(each) for name, each in inputs.items()}
    return model.generate(**tensors, max_new_tokens=new)[:, -new:].tolist()


def attempt(job):
    try:
        return generate(**job)
    except Exception as error:
        return repr(error)


print(json.dumps([attempt(job) for job in json.load(sys.stdin)]))
