"""What the tests of speech and music share."""

import torch

from tests.models import batch


def text(rows, length=7):
    """Each row has one more pad on the right than the one before."""
    return {name: tensor.flip(1) for name, tensor in batch(rows, length, padded=True).items()}


def from_one_seed(*calls):
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        return [(torch.manual_seed(3), call())[1] for call in calls]
