"""Keep the paths of the author's machine out of saved graphs."""

from __future__ import annotations

import re
from typing import Any

import onnx_ir as ir

from nbtools.graph import exporter_metadata
from nbtools.graph.provenance import SOURCE, source_of
from nbtools.graph.snapshot import values_of
from nbtools.graph.weights import graphs_of

# A source file in quotes, or at the start of a line as TorchScript has it. Either may have spaces.
_SOURCE_FILE = re.compile(r"""(?:^|(?<=["']))(?:[A-Za-z]:\\|/)[^"'\n]*?\.py\b|(?<=File ")[^"\n]+""", re.MULTILINE)


def remove_local_paths(model: ir.Model) -> None:
    """Remove the paths of the author's machine, which other exporters record in stack traces.

    This edits `model`, so pass a snapshot. Each node keeps the source line that it shows.
    """
    graphs = graphs_of(model)
    nodes = [node for graph in graphs for node in graph]
    for node in nodes:
        if exporter_metadata.STACK_TRACE in node.metadata_props:
            node.metadata_props[SOURCE] = source_of(node)
            del node.metadata_props[exporter_metadata.STACK_TRACE]
    holder: Any
    for holder in (model, *graphs, *nodes, *values_of(model)):
        holder.doc_string = holder.doc_string and _shorten_paths(holder.doc_string)
        metadata = holder.metadata_props
        metadata.update({key: _shorten_paths(text) for key, text in metadata.items() if key != SOURCE})


def _shorten_paths(text: str) -> str:
    return _SOURCE_FILE.sub(lambda found: exporter_metadata.portable_path(found[0]), text)
