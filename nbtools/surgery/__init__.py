"""Named edits of a model's graphs. Call one to get a `Surgery`, and pass that to `Session.preview` or `apply`."""

from nbtools.surgery.attention.multi_head_attention import multi_head_attention
from nbtools.surgery.definition import Surgery, define
from nbtools.surgery.draft import Draft
from nbtools.surgery.edits.duplicate_weights import hoist_weights, share_weights
from nbtools.surgery.edits.expose import expose
from nbtools.surgery.edits.extract import extract
from nbtools.surgery.edits.fix_shapes import fix_shapes
from nbtools.surgery.edits.infer_shapes import infer_shapes
from nbtools.surgery.edits.last_token_logits import last_token_logits
from nbtools.surgery.edits.output_cross_attention import output_cross_attention
from nbtools.surgery.edits.pad_vocab import pad_vocab
from nbtools.surgery.edits.simplify import simplify
from nbtools.surgery.fusions.fold_batch_norms import fold_batch_norms
from nbtools.surgery.fusions.fuse_activations import fuse_activations
from nbtools.surgery.fusions.fuse_linear import fuse_linear
from nbtools.surgery.fusions.fuse_norms import fuse_norms
from nbtools.surgery.fusions.fuse_recurrence import fuse_recurrence
from nbtools.surgery.fusions.pack_qkv import pack_qkv
from nbtools.surgery.fusions.separate_norms import separate_norms
from nbtools.surgery.hand_edits.convert_opset import convert_opset
from nbtools.surgery.hand_edits.interface import cast_ports, cut, rename
from nbtools.surgery.hand_edits.nodes import insert_node, remove_node, rewire, set_attribute, set_constant
from nbtools.surgery.in_graph.loop import generation_loop
from nbtools.surgery.in_graph.search_op import generation_op
from nbtools.surgery.kv_cache.absorb_latents import absorb_latents
from nbtools.surgery.kv_cache.group_query_attention import group_query_attention
from nbtools.surgery.kv_cache.indirect_cache import indirect_cache
from nbtools.surgery.kv_cache.shared_buffer import shared_buffer
from nbtools.surgery.kv_cache.split_prefill import split_prefill
from nbtools.surgery.kv_cache.static_cache import static_cache
from nbtools.surgery.one_pass.pooled_token_only import pooled_token_only
from nbtools.surgery.one_pass.remove_padding import remove_padding
from nbtools.surgery.quantization.quantize_dynamic import quantize_dynamic
from nbtools.surgery.quantization.quantize_weights import quantize_weights
from nbtools.surgery.quantization.static.surgery import quantize_static
from nbtools.surgery.quantization.to_float16 import to_float16

__all__ = [
    "Draft",
    "Surgery",
    "absorb_latents",
    "cast_ports",
    "convert_opset",
    "cut",
    "define",
    "expose",
    "extract",
    "fix_shapes",
    "fold_batch_norms",
    "fuse_activations",
    "fuse_linear",
    "fuse_norms",
    "fuse_recurrence",
    "generation_loop",
    "generation_op",
    "group_query_attention",
    "hoist_weights",
    "indirect_cache",
    "infer_shapes",
    "insert_node",
    "last_token_logits",
    "multi_head_attention",
    "output_cross_attention",
    "pack_qkv",
    "pad_vocab",
    "pooled_token_only",
    "quantize_dynamic",
    "quantize_static",
    "quantize_weights",
    "remove_node",
    "remove_padding",
    "rename",
    "rewire",
    "separate_norms",
    "set_attribute",
    "set_constant",
    "share_weights",
    "shared_buffer",
    "simplify",
    "split_prefill",
    "static_cache",
    "to_float16",
]


def __dir__() -> list[str]:
    return __all__
