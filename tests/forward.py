"""Inputs for the tiny models that make one forward pass, and PyTorch's outputs, made without the library's help."""

import torch

from tests.models import batch


def inputs_for(name, rows, length):
    """`length` counts tokens, frames, points or pixels, whichever varies. Where there is a mask, rows are padded."""
    noise = torch.Generator().manual_seed(rows + length)
    ids, mask = (tensor.flip(1) for tensor in batch(rows, length, padded=True).values())
    text = {"input_ids": ids, "attention_mask": mask}

    def pixels(height, width, count=rows):
        return {"pixel_values": torch.randn(count, 3, height, width, generator=noise)}

    if name.startswith("wav"):
        samples = 2700 + 321 * length
        real = torch.arange(samples) < samples - 320 * (length - mask.sum(1, keepdim=True))
        return {"input_values": torch.randn(rows, samples, generator=noise) * real, "attention_mask": real.long()}
    match name:
        case "bert" | "sentence-transformers":
            return {**text, "token_type_ids": ids % 2}
        case "clip" | "sentence-transformers-clip":
            ids[torch.arange(rows), mask.sum(1) - 1] = 259
            return {**text, **pixels(16, 16, rows % 3 + 1)} if name == "clip" else text
        case "sam":
            points = torch.rand(rows, rows % 3 + 1, length, 2, generator=noise) * 64
            return {**pixels(64, 64), "input_points": points, "input_labels": (points[..., 0] % 3).long() - 1}
        case "vitpose":
            return {**pixels(64, 48), "dataset_index": torch.arange(rows) % 3}
    return pixels(*{"vit": (32, 32), "mgp-str": (8, 32), "resnet": (30 + length, 9 + 2 * length)}[name])


def outputs_of(model, inputs):
    is_embedder = hasattr(model, "encode")
    with torch.no_grad():
        result = model(dict(inputs)) if is_embedder else model(**inputs)
    if isinstance(result.get("logits"), tuple):
        result = dict(zip(("char_logits", "bpe_logits", "wp_logits"), result["logits"], strict=True))
    return {key: each.numpy() for key, each in result.items() if torch.is_tensor(each) and key not in inputs}
