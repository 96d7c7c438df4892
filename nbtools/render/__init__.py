"""Show results as text, HTML or matplotlib figures.

A function in `results/` describes a result as a `Page` of blocks, which `formats` renders as text or HTML. `plots/`
draws the figures, and is imported only on demand because matplotlib is slow to load.
"""

from nbtools.render import results  # noqa: F401  Importing it registers the describers.
from nbtools.render.formats import to_html, to_text

__all__ = ["to_html", "to_text"]
