"""What `generation_loop` and `generation_op` need to know about a model."""

from __future__ import annotations

from nbtools.bundle.bundle import Bundle


class SingleFileHooks:
    """The model-specific parts of a single file. The defaults serve decoders and encoder-decoders like T5."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
