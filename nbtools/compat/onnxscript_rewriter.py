"""The private parts of onnxscript's pattern matcher that nbtools changes."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

from onnxscript.rewriter import RewriteRule, _matcher


def match_zero_exactly() -> AbstractContextManager[Any]:
    """Return a context in which only 0 matches a pattern's 0.

    Otherwise anything up to 1e-8 does, and the rule that drops `x + 0` also drops the epsilon under a division.
    """

    def is_close(found: float, wanted: float, rel_tol: float, abs_tol: float) -> bool:
        return math.isclose(found, wanted, rel_tol=rel_tol)

    return mock.patch.object(_matcher, "math", SimpleNamespace(isclose=is_close))


def match_by_operator_first() -> AbstractContextManager[Any]:
    """Return a context in which a rule is tried only at the nodes of the operator that its pattern ends in.

    onnxscript sets up a whole match for every rule at every node, which is most of the time that its optimizer takes.
    """
    try_rewrite = RewriteRule.try_rewrite

    @cache
    def may_match(rule: RewriteRule, op_type: str) -> bool:
        return bool(rule._target_pattern.output_nodes[0].op.matches(op_type))

    def try_if_it_may_match(rule: RewriteRule, model: Any, graph: Any, node: Any, **options: Any) -> Any:
        return try_rewrite(rule, model, graph, node, **options) if may_match(rule, node.op_type) else None

    return mock.patch.object(RewriteRule, "try_rewrite", try_if_it_may_match)
