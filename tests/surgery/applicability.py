"""Which built-in surgery applies to which tiny model, with its default arguments, on a fresh export.

`yes`: it matches at least once. `-`: it finds nothing and says why. `refused`: it raises `nb.Error`.
`llama@18` is exported at opset 18, and `t5@merged` with the merged layout.

A new surgery needs a row. A new architecture needs no column, unless it is of a kind that none of these stands for.
"""

from enum import Enum

import pytest

from nbtools import surgery as S
from nbtools.surgery.definition import SURGERIES
from tests.models import exported

TABLE = """
surgery                gpt2 llama llama@18 opt falcon t5  t5@merged whisper bert resnet speecht5 musicgen mamba2
absorb_latents         -    -     -        -   -      -   -         -       -    -      -        -        -
expose                 yes  yes   yes      yes yes    yes yes       yes     yes  yes    yes      yes      yes
extract                yes  yes   yes      yes yes    yes yes       yes     yes  yes    yes      yes      yes
fix_shapes             -    -     -        -   -      -   -         -       yes  yes    -        -        -
fold_batch_norms       -    -     -        -   -      -   -         -       -    yes    yes      -        -
fuse_activations       yes  yes   yes      -   -      -   -         -       -    -      -        -        yes
fuse_linear            -    yes   yes      yes yes    yes yes       yes     yes  -      yes      yes      yes
fuse_norms             yes  yes   yes      yes yes    yes yes       yes     yes  -      yes      yes      yes
fuse_recurrence        -    -     -        -   -      -   -         -       -    -      -        -        yes
generation_loop        yes  yes   yes      yes yes    yes yes       yes     -    -      -        -        yes
generation_op          yes  yes   yes      yes yes    yes refused   yes     -    -      -        -        refused
group_query_attention  yes  yes   yes      yes yes    yes yes       yes     -    -      -        -        -
hoist_weights          -    -     -        -   -      -   -         -       -    -      -        -        -
indirect_cache         yes  yes   yes      yes yes    yes refused   yes     -    -      -        -        refused
infer_shapes           yes  yes   yes      yes yes    yes yes       yes     yes  -      yes      yes      yes
last_token_logits      yes  yes   yes      yes yes    yes yes       yes     -    -      -        -        yes
multi_head_attention   yes  yes   yes      yes yes    yes yes       yes     yes  -      yes      yes      -
output_cross_attention -    -     -        -   -      yes yes       yes     -    -      -        -        -
pack_qkv               -    yes   yes      yes -      yes yes       yes     yes  -      yes      yes      -
pad_vocab              yes  yes   yes      yes yes    yes yes       yes     -    -      -        -        yes
pooled_token_only      -    -     -        -   -      -   -         -       -    -      -        -        -
quantize_dynamic       yes  yes   yes      yes yes    yes yes       yes     yes  yes    yes      yes      yes
quantize_static        yes  yes   yes      yes yes    yes yes       yes     yes  yes    yes      yes      yes
quantize_weights       yes  yes   yes      yes yes    yes yes       yes     yes  yes    yes      yes      yes
remove_padding         -    -     -        -   -      -   -         -       yes  -      -        -        -
separate_norms         yes  -     -        yes yes    -   -         yes     yes  -      yes      yes      -
share_weights          -    -     -        -   -      -   -         -       -    -      -        -        -
shared_buffer          yes  yes   yes      yes yes    yes refused   yes     -    -      -        -        refused
simplify               yes  yes   yes      yes yes    yes yes       yes     -    -      yes      yes      yes
split_prefill          yes  yes   yes      yes yes    yes yes       yes     -    -      -        -        refused
static_cache           yes  yes   yes      yes yes    yes refused   yes     -    -      -        -        refused
to_float16             yes  yes   yes      yes yes    yes yes       yes     yes  yes    yes      yes      yes
"""
OWN_MODELS = {"absorb_latents": "deepseek_v3", "pooled_token_only": "vit"}
"""For a surgery that is for one kind of architecture and has no column, a model to which it applies."""
NOTHING_TO_OPTIMIZE = ("sam",)
"""The tiny models in which `optimize()` finds nothing. It has to change every other one."""


class Outcome(Enum):
    APPLIES = "yes"
    FINDS_NOTHING = "-"
    REFUSED = "refused"


EDITS_BY_NAME = [
    *(S.rename, S.cast_ports, S.cut, S.convert_opset),
    *(S.set_attribute, S.set_constant, S.remove_node, S.insert_node, S.rewire),
]
"""Their arguments decide where these apply, so they have no row. `test_hand_edits*.py` test them."""
BUILT_IN = [getattr(S, name) for name in S.__all__ if name in SURGERIES and SURGERIES[name] not in EDITS_BY_NAME]
(_, *REPRESENTATIVES), *_ROWS = (line.split() for line in TABLE.strip().splitlines())
OUTCOMES = {surgery: dict(zip(REPRESENTATIVES, map(Outcome, cells), strict=True)) for surgery, *cells in _ROWS}


def get_outcome(surgery_name, model_name):
    if surgery_name not in OUTCOMES:
        pytest.fail(f"{surgery_name} has no row in the table of {__name__}. Add one that says where it applies.")
    return OUTCOMES[surgery_name][model_name]


def export_model(name):
    """The tiny model and a fresh session, for a name as the table's heading writes it."""
    name, _, variant = name.partition("@")
    if not variant:
        return exported(name)
    return exported(name, opset=int(variant)) if variant.isdigit() else exported(name, layout=variant)
