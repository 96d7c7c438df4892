import copy

import numpy as np
import pytest
import torch

from nbtools import surgery as S
from tests.models import assert_close, batch, exported, source_for


@pytest.mark.parametrize(
    ("name", "options"),
    [("t5", {}), ("bart", {}), ("trocr", {}), ("whisper", {"opset": 18}), ("whisper", {"layout": "merged"})],
    ids=str,
)
def test_the_weights_are_those_of_pytorch(name, options):
    model, session = exported(name, **options)
    eager, inputs = copy.deepcopy(model), {**source_for(model, 3), "decoder_input_ids": batch(3, 4)["input_ids"]}
    for module in eager.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = "eager"
    assert session.apply(S.output_cross_attention()).matched == 3
    with torch.no_grad():
        expected = torch.stack(eager(**inputs, output_attentions=True).cross_attentions)
    assert_close(session.run(**inputs)["cross_attentions"], expected.numpy())


@pytest.mark.parametrize("caches", [False, True])
def test_a_float16_model_gives_them_as_float32(caches):
    inputs, found = {"input_ids": [[5, 6, 7]], "decoder_input_ids": [[0, 9]]}, []
    for earlier in ([], [S.to_float16(caches=caches)]):
        _, session = exported("t5")
        for surgery in (*earlier, S.output_cross_attention()):
            session.apply(surgery)
        found.append(np.array(session.run(**inputs)["cross_attentions"]))
    np.testing.assert_allclose(*found, atol=0.02, strict=True)
