from __future__ import annotations

from nbtools.bundle.roles import Role
from nbtools.runtime.layout import takes_one_token
from nbtools.surgery.attention.buffering import why_no_cache
from nbtools.surgery.attention.sizes import axis_name, fix_sizes
from nbtools.surgery.definition import define_whole
from nbtools.surgery.perform import Rework

PREFILL = "prefill"


@define_whole("interface")
def split_prefill(rework: Rework) -> None:
    """Make two graphs of the decoder: `prefill` for the prompt, and `decoder` for steps of exactly one token.

    With that length a number, much of the shape arithmetic in the step graph folds away, and kernels that take a single
    token become possible. The two graphs share their weights, which are saved once. ONNX Runtime still loads each
    graph on its own, so running takes more memory.
    """
    bundle = rework.bundle
    if not any(bundle.named(part, Role.PAST) for part in bundle):
        rework.skip(why_no_cache(bundle))
    elif takes_one_token(bundle, bundle.decoder):
        rework.skip("its decoder takes one token at a time already")
    else:
        with rework.editing(bundle.decoder, into=PREFILL):
            pass
        with rework.editing(bundle.decoder) as draft:
            fix_sizes(draft, {axis_name(draft.port(Role.TOKENS), 1): 1})
        rework.done()
