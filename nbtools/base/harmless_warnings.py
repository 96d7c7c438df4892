"""Hide the warnings of other libraries that are known to be harmless, while a call of ours runs.

No level, handler or filter of the user's is changed, and every message that is not listed here still shows.
"""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_LIBRARIES = ("transformers", "huggingface_hub")
_HARMLESS = (
    # PyTorch is only the reference, so its speed does not matter.
    "is falling back to its reference PyTorch implementation",
    "The fast path is not available",
    # An image processor runs on Pillow as well.
    "requires torchvision (not installed); falling back",
    "backend is not available. Falling back to",
    # Public models need no token, and a refused download is an error that asks for one.
    "sending unauthenticated requests to the HF Hub",
    # These are about a checkpoint's own files or code, and transformers does the right thing with them.
    "so we will NOT tie them",
    "Ignoring clean_up_tokenization_spaces=True for BPE tokenizer",
    "Using custom `forced_decoder_ids` from the (generation) config",
    "Please make sure the generation config includes `forced_bos_token_id",
    "Chat templates should be in a 'chat_template.jinja' file",
    "is overwritten by shared",
    "`torch_dtype` is deprecated",
    "`use_return_dict` is deprecated",
    # MusicGen's start and padding token lies just past its codebook by design.
    "within the vocabulary (between 0 and 2047), got 2048",
    # Our own calls of `generate` ask for the scores, and get them.
    "flags are not valid and may be ignored: ['output_scores']",
    # These describe what the model always does.
    "Transcription using a multilingual Whisper will default to language detection",
    "this automatically sets `return_segments=True`",
    "Input ids are automatically padded",
    "Initializing global attention on",
)
# An entry of `warnings.filters`, for the default spectrogram of some feature extractors.
_IGNORED = ("ignore", re.compile("At least one mel filter has all zero values"), UserWarning, None, 0)


@contextmanager
def hide_harmless_warnings(*more: str) -> Iterator[None]:
    """Hide the known harmless messages inside the block, and any that hold one of the phrases `more`."""

    def is_wanted(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        return not any(phrase in message for phrase in (*_HARMLESS, *more))

    # `catch_warnings` would also undo the filters that other threads, or modules on import, add in the meantime.
    filters: list[object] = warnings.filters  # type: ignore[assignment]

    def remove_filter() -> None:
        with suppress(ValueError):
            filters.remove(_IGNORED)

    with ExitStack() as undo:
        undo.callback(remove_filter)
        filters.insert(0, _IGNORED)
        for handler in (each for library in _LIBRARIES for each in logging.getLogger(library).handlers):
            undo.callback(handler.removeFilter, is_wanted)
            handler.addFilter(is_wanted)
        yield
