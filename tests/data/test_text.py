import pytest

from nbtools.data.text import tokenize
from nbtools.models.common.tiny import build_byte_tokenizer

pytestmark = pytest.mark.quick


def test_a_tokenizer_without_a_pad_token_pads_with_its_end_token_or_zero():
    tokenizer = build_byte_tokenizer()
    tokenizer.pad_token = None
    ids, mask = tokenize("abc", tokenizer)
    assert (ids.tolist(), mask.tolist()) == ([tokenizer("abc").input_ids], [[1, 1, 1]])
    assert tokenize(["a", "bc"], tokenizer)[0][0, 0] == tokenizer.eos_token_id
    tokenizer.eos_token = None
    ids, mask = tokenize(["a", "bc"], tokenizer)
    assert (ids[0, 0], mask.tolist()) == (0, [[0, 1], [1, 1]])
