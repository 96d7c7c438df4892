"""Separate graphs for the prefill and for the decode step."""

from __future__ import annotations

from nbtools.bundle.roles import Role
from nbtools.runtime.layout import takes_one_token
from nbtools.surgery.attention.sizes import axis_name, fix_sizes
from nbtools.surgery.definition import define_whole
from nbtools.surgery.kv_cache.common import has_text_cache, refuse_other_state
from nbtools.surgery.perform import BundleEditor

PREFILL = "prefill"


@define_whole("interface")
def split_prefill(editor: BundleEditor) -> None:
    """Make two graphs of the decoder: `prefill` for the prompt, and `decoder` for steps of exactly one token.

    With that length a number, much of the shape arithmetic in the step graph folds away, and kernels that take a single
    token become possible. The two graphs share their weights, which are saved once. ONNX Runtime still loads each
    graph on its own, so running takes more memory.
    """
    bundle = editor.bundle
    if not has_text_cache(editor):
        return
    refuse_other_state(editor.bundle, "split_prefill")
    if takes_one_token(bundle, bundle.decoder):
        editor.skip("its decoder takes one token at a time already")
    else:
        with editor.editing(bundle.decoder, into=PREFILL):
            pass
        with editor.editing(bundle.decoder) as draft:
            fix_sizes(draft, {axis_name(draft.port(Role.TOKENS), 1): 1})
        editor.done()
