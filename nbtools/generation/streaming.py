"""A streamer that keeps the text so far, for a front end to show while `generate` runs."""

from __future__ import annotations

from typing import Any


class TextBuffer:
    """Takes the tokens of one sequence as transformers' streamers do. Any thread may read `text`."""

    def __init__(self, tokenizer: Any) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._token_ids: list[int] | None = None

    def put(self, tokens: Any) -> None:
        """Add new tokens. The first call brings the prompt."""
        if self._token_ids is None:
            self._token_ids = []
            return
        self._token_ids += tokens.reshape(-1).tolist()
        # A character may take several tokens, and decodes to U+FFFD until its last one has come.
        self.text = self._tokenizer.decode(self._token_ids, skip_special_tokens=True).rstrip("\ufffd")

    def end(self) -> None:
        return
