"""Find attentions in any form, describe each as a `Site`, and write it back as a fused kernel.

`multi_head_attention` and the surgeries in `kv_cache` are built on this.
"""
