"""Greedy search for a padded batch in optimum-onnx."""

import torch
from jobs import answer_jobs
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSeq2SeqLM


def generate(folder, inputs, new, start):
    model = (ORTModelForCausalLM if start is None else ORTModelForSeq2SeqLM).from_pretrained(folder)
    tensors = {name: torch.tensor(each) for name, each in inputs.items()}
    return model.generate(**tensors, max_new_tokens=new)[:, -new:].tolist()


answer_jobs(generate)
