"""Named edits of a model's graphs. Call one to get a `Surgery`, and hand that to `Session.preview` or `apply`."""

from nbtools.surgery.definition import Surgery, define
from nbtools.surgery.draft import Draft
from nbtools.surgery.fuse_activations import fuse_activations
from nbtools.surgery.fuse_norms import fuse_norms
from nbtools.surgery.hoist_weights import hoist_weights
from nbtools.surgery.last_token_logits import last_token_logits
from nbtools.surgery.output_cross_attention import output_cross_attention
from nbtools.surgery.pack_qkv import pack_qkv
from nbtools.surgery.share_weights import share_weights

__all__ = [
    "Draft",
    "Surgery",
    "define",
    "fuse_activations",
    "fuse_norms",
    "hoist_weights",
    "last_token_logits",
    "output_cross_attention",
    "pack_qkv",
    "share_weights",
]
