"""Models and exports that the tests share. An export takes seconds, so each is made once."""

import copy
import os
from functools import cache
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

import nbtools as nb
from nbtools.bundle.storage.manifest import MANIFEST
from nbtools.models.common.forward_family import ForwardFamily
from nbtools.models.common.tiny import build_tiny_decoder
from nbtools.models.registry import MODEL_TASKS, load_families
from nbtools.session.workspace import Workspace
from tests.architectures import SETTINGS

_OTHERS = [family for family in load_families().values() if isinstance(family, ForwardFamily)]
FORWARD = [name for family in _OTHERS for name in family.tiny]
ONE_PASS = [name for family in _OTHERS if family.name not in MODEL_TASKS for name in family.tiny]
MULTIMODAL = [name for each in load_families().values() if "audio-text-to-text" in each.tasks for name in each.tiny]
TINY = [name for family in load_families().values() for name in family.tiny if name not in (*FORWARD, *MULTIMODAL)]
"""The other models that generate text."""
DECODERS = [name for family in load_families().values() if "text-generation" in family.tasks for name in family.tiny]
ENCODER_DECODERS = [name for name in TINY if name not in DECODERS]


@cache
def finished(name, **options):
    export = nb.stepwise(nb.tiny(name), **options)
    export.finish()
    return export


def exported(name, **options):
    """A tiny model, not to be changed, and a fresh session on it."""
    model, bundle = _shared(name, **options)
    return model, nb.Session(bundle, Workspace(bundle, model))


@cache
def _shared(name, **options):
    """Saved for the other test processes. Set NBTOOLS_TEST_EXPORTS to a folder to keep them between runs."""
    folder = Path(os.environ["NBTOOLS_TEST_EXPORTS"], "-".join([name, *(f"{k}={v}" for k, v in options.items())]))
    with FileLock(f"{folder}.lock"):
        if not (folder / MANIFEST).exists():
            _export_and_check_that_the_model_is_as_found(name, options).save(folder)
    return build_tiny(name), nb.load(folder).bundle


def build_tiny(name):
    return build_tiny_decoder(name, **SETTINGS[name]) if name in SETTINGS else nb.tiny(name)


def _export_and_check_that_the_model_is_as_found(name, options):
    model = build_tiny(name).train()
    before, generator = fingerprint(model), torch.get_rng_state()
    session = nb.export(model, **options)
    session.parity()
    assert fingerprint(model) == before
    assert torch.equal(torch.get_rng_state(), generator)
    return session


def altered(model, name, change):
    """A copy of `model` with one weight changed."""
    other = copy.deepcopy(model)
    with torch.no_grad():
        weight = other.get_parameter(name)
        weight.copy_(change(weight.clone()))
    return other


def batch(rows, length, padded=False, seed=0):
    """Random prompts. When padded, each row has one more pad on the left than the one before."""
    ids = torch.from_numpy(np.random.default_rng(seed).integers(3, 250, (rows, length)))
    pads = torch.arange(rows).clamp(max=length - 1) * padded
    mask = (torch.arange(length) >= pads[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def source_for(model, rows, length=7):
    """What an encoder-decoder reads. Where that has a mask, the later rows are padded on the right."""
    ids, mask = (tensor.flip(1) for tensor in batch(rows, length, padded=True).values())
    config, noise = model.get_encoder().config, torch.Generator().manual_seed(0)
    match model.main_input_name:
        case "input_features":
            shape = config.num_mel_bins, 2 * config.max_source_positions
        case "pixel_values":
            shape = 3, config.image_size, config.image_size
        case "flattened_patches":
            pixels = torch.randn(rows, length, config.patch_embed_hidden_size, generator=noise)
            patches = torch.cat([ids[..., None] % 5, ids[..., None] % 7, pixels], dim=-1)
            return {"flattened_patches": patches * mask[..., None], "attention_mask": mask}
        case _:
            return {"input_ids": ids, "attention_mask": mask}
    return {model.main_input_name: torch.randn(rows, *shape, generator=noise)}


def prompts_for(model, rows):
    return source_for(model, rows) if model.config.is_encoder_decoder else batch(rows, 6, padded=True)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def logits_of(model, **inputs):
    with torch.no_grad():
        return model(**inputs).logits.numpy()


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=5e-5, rtol=0, equal_nan=False)


# sentence-transformers fills this on any forward pass.
_MEMO = "_method_signature_cache"


def fingerprint(model):
    """All that an export could leave behind on a model."""
    modules = {
        path: (type(module), {name: _state(value) for name, value in vars(module).items() if name != _MEMO})
        for path, module in model.named_modules()
    }
    weights = {name: (tensor.dtype, tensor.float().numpy().tobytes()) for name, tensor in model.state_dict().items()}
    configs = [getattr(model, name, None) for name in ("config", "generation_config")]
    return modules, weights, [repr(vars(config)) for config in configs if config]


def _state(value):
    """Containers go by their contents, since tracing rebuilds them."""
    if isinstance(value, dict):
        return [(key, _state(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return list(map(_state, value))
    return value if isinstance(value, bool | int | float | str | None) else id(value)


def op_types(session):
    return [node.op_type for model in session.bundle.values() for node in model.graph.all_nodes()]
