"""Find out what a decoder's attention mask does. Models build it in many ways, so it is evaluated and not parsed."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nbtools.bundle.roles import Role
from nbtools.runtime.layout import takes_one_token
from nbtools.surgery.attention.lengths import Lengths
from nbtools.surgery.attention.masks import build_full_bias, is_masking_value
from nbtools.surgery.attention.probe import MaskProbe
from nbtools.surgery.attention.site import Site, UnsupportedAttention
from nbtools.surgery.draft import Draft
from nbtools.surgery.kv_cache.common import get_max_positions

_SHORT_LENGTH = 5


@dataclass(frozen=True, eq=False)
class CausalMask:
    """What a layer's causal mask lets each token attend to."""

    window: int | None
    """How many tokens each one sees, itself included; `None` if all before it, or if `is_plain` is not."""
    is_plain: bool
    """Whether the window and the padding are all that there is to it. A position bias is more."""
    probe: MaskProbe


class MaskAnalyzer:
    """Analyzes the masks of one graph. Most layers share theirs, which is then evaluated once."""

    def __init__(self, nodes: Lengths) -> None:
        self._nodes = nodes
        self._known: dict[object, CausalMask] = {}

    def analyze(self, site: Site) -> CausalMask:
        """Describe the mask of `site`, and raise if it is not causal."""
        draft, bias = self._nodes.draft, build_full_bias(site, self._nodes)
        if bias is None or site.cache is None:
            raise UnsupportedAttention("it is not causal")
        if bias not in self._known:
            self._known[bias] = _evaluate_mask(MaskProbe(draft, bias, site.cache.past[0]), site, draft)
        return self._known[bias]


def build_test_masks(draft: Draft, total: int) -> np.ndarray:
    """Build three rows: a full one, and if the graph takes a mask, one padded on the left and one with a gap."""
    mask = np.ones((3, total), np.int64)
    if draft.port(Role.MASK):
        mask[1, : total // 2] = mask[2, total // 2 : total - 1][:1] = 0
    return mask


def _evaluate_mask(probe: MaskProbe, site: Site, draft: Draft) -> CausalMask:
    """Measure the window at the longest length, and check at short ones that the mask does nothing else."""
    longest = get_max_positions(draft.bundle)
    last_row = probe(np.ones((1, longest)), 1)
    seen = int((~is_masking_value(last_row[0, 0, 0], site.dtype)).sum())
    window, is_plain = seen if seen < longest else None, not last_row[~is_masking_value(last_row, site.dtype)].any()
    max_new = 1 if takes_one_token(draft.bundle, draft.part) else _SHORT_LENGTH
    for total in {min(each, longest) for each in (1, _SHORT_LENGTH, 2 * _SHORT_LENGTH, seen + 2 if window else 1)}:
        mask, new = build_test_masks(draft, total), min(total, max_new)
        bias = probe(mask, new)
        visible = ~is_masking_value(bias, site.dtype)
        distances = np.arange(total - new, total)[:, None] - np.arange(total)
        if (visible & (distances < 0)).any():
            raise UnsupportedAttention("it is not causal")
        expected = (distances >= 0) & (distances < seen) & (mask[:, None, None] == 1)
        is_plain = is_plain and bool((visible == expected).all()) and not bias[visible].any()
    return CausalMask(window if is_plain else None, is_plain, probe)
