"""`s.inspect`: one recorded call of the graphs, its values, and the numbers that a view shows of them."""

from nbtools.session.inspection.inspection import Inspection
from nbtools.session.inspection.inspector import Inspector, attach_view

__all__ = ["Inspection", "Inspector", "attach_view"]
