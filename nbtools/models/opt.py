"""OPT. It traces as it is, in all its forms.

Its norms stand before the block (`do_layer_norm_before`) or, in opt-350m, after it. That model also projects between
narrow embeddings and a wider stream. Positions are looked up two rows further down the table, and the graph adds that
offset itself, so `position_ids` start at 0 as for any other model.
"""

from functools import partial

from nbtools.models.common.tiny import build_tiny_decoder
from nbtools.models.decoder import derive_family

FAMILY = derive_family(
    "opt", patches=lambda model: [], tiny={"opt": partial(build_tiny_decoder, "opt", word_embed_proj_dim=16)}
)
