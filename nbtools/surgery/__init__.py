"""Named edits of a model's graphs. Call one to get a `Surgery`, and hand that to `Session.preview` or `apply`."""

from nbtools.surgery.attention.group_query_attention import group_query_attention
from nbtools.surgery.attention.indirect_cache import indirect_cache
from nbtools.surgery.attention.multi_head_attention import multi_head_attention
from nbtools.surgery.attention.shared_buffer import shared_buffer
from nbtools.surgery.attention.split_prefill import split_prefill
from nbtools.surgery.attention.static_cache import static_cache
from nbtools.surgery.definition import Surgery, define
from nbtools.surgery.draft import Draft
from nbtools.surgery.expose import expose
from nbtools.surgery.extract import extract
from nbtools.surgery.fix_shapes import fix_shapes
from nbtools.surgery.fuse_activations import fuse_activations
from nbtools.surgery.fuse_linear import fuse_linear
from nbtools.surgery.fuse_norms import fuse_norms
from nbtools.surgery.hoist_weights import hoist_weights
from nbtools.surgery.infer_shapes import infer_shapes
from nbtools.surgery.last_token_logits import last_token_logits
from nbtools.surgery.loop import generation_loop
from nbtools.surgery.lossy.quantize_dynamic import quantize_dynamic
from nbtools.surgery.lossy.quantize_weights import quantize_weights
from nbtools.surgery.lossy.to_float16 import to_float16
from nbtools.surgery.output_cross_attention import output_cross_attention
from nbtools.surgery.pack_qkv import pack_qkv
from nbtools.surgery.pad_vocab import pad_vocab
from nbtools.surgery.search_op import generation_op
from nbtools.surgery.share_weights import share_weights
from nbtools.surgery.simplify import simplify

__all__ = [
    "Draft",
    "Surgery",
    "define",
    "expose",
    "extract",
    "fix_shapes",
    "fuse_activations",
    "fuse_linear",
    "fuse_norms",
    "generation_loop",
    "generation_op",
    "group_query_attention",
    "hoist_weights",
    "indirect_cache",
    "infer_shapes",
    "last_token_logits",
    "multi_head_attention",
    "output_cross_attention",
    "pack_qkv",
    "pad_vocab",
    "quantize_dynamic",
    "quantize_weights",
    "share_weights",
    "shared_buffer",
    "simplify",
    "split_prefill",
    "static_cache",
    "to_float16",
]


def __dir__() -> list[str]:
    return __all__
