"""Named edits of a model's graphs. Call one to get a `Surgery`, and hand that to `Session.preview` or `apply`."""

from nbtools.surgery.definition import Surgery, define
from nbtools.surgery.draft import Draft
from nbtools.surgery.fuse_activations import fuse_activations
from nbtools.surgery.fuse_norms import fuse_norms
from nbtools.surgery.last_token_logits import last_token_logits

__all__ = ["Draft", "Surgery", "define", "fuse_activations", "fuse_norms", "last_token_logits"]
