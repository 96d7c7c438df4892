"""A bundle and its recipe as a folder. docs/formats.md describes the result."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error, explained
from nbtools.bundle import manifest, recipe
from nbtools.bundle.bundle import MODEL, Bundle
from nbtools.bundle.documents import to_json
from nbtools.bundle.manifest import MANIFEST, Manifest, SavedPart, read_manifest
from nbtools.bundle.recipe import RECIPE, Recipe
from nbtools.bundle.roles import Role
from nbtools.bundle.skeletons import read_skeleton, skeleton_file, skeletons
from nbtools.bundle.transaction import replacing, saved_file
from nbtools.graph.contents import stored_tensors
from nbtools.graph.files import read_model
from nbtools.graph.sharing import share_storage
from nbtools.graph.snapshot import snapshot
from nbtools.graph.values import large_weights

# A protobuf holds 2 GiB, which leaves 147 MB for the graph itself.
MOST_EMBEDDED_BYTES = 2_000_000_000


def save_bundle(bundle: Bundle, steps: Recipe, folder: Path) -> None:
    advice = "An earlier save there is untouched. Check the path, its permissions and the free space."
    with progress.task("Saving"), explained(f"Cannot save to {folder}", advice), replacing(folder) as staging:
        graphs = {part: snapshot(model) for part, model in bundle.items()}
        data = () if _embeds_weights(bundle) else _write_weights(graphs, staging)
        parts = {part: SavedPart(_file_name(part, bundle), dict(bundle.ports.get(part, {}))) for part in bundle}
        contents = Manifest(
            parts, data, tuple(bundle.assets), bundle.origin, bundle.text, bundle.record, bundle.lossy, bundle.forward
        )
        inner_files: dict[str, bytes] = {}
        if bundle.inner is not None:
            inner = {part: SavedPart(skeleton_file(part), dict(bundle.inner.ports[part])) for part in bundle.inner}
            contents = replace(contents, search=bundle.search, inner=inner)
            inner_files = skeletons(bundle.inner, bundle[MODEL])
        files = {
            **inner_files,
            **{parts[part].file: ir.to_proto(model).SerializeToString() for part, model in graphs.items()},
            **bundle.assets,
            RECIPE: to_json(steps, recipe.FORMAT),
            MANIFEST: to_json(contents, manifest.FORMAT),
        }
        for name, content in files.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_bytes(content)


def load_bundle(folder: Path) -> tuple[Bundle, Recipe]:
    if not (folder / MANIFEST).exists():
        found = ", ".join(sorted(file.name for file in folder.glob("*.onnx")))
        advice = f"Load one of its files instead: {found}." if found else "For a checkpoint, use nb.export."
        raise Error(f"{folder} was not saved by nbtools: it has no {MANIFEST}. {advice}")
    saved = read_manifest(folder)
    # A graph that was saved again by another tool may need none of our data, and says so itself if it does.
    if missing := sorted(name for name in saved.files - set(saved.data) if not saved_file(folder, name).is_file()):
        raise Error(f"{folder} lacks {', '.join(missing)}. Copy the whole folder, or save the model again.")
    with progress.task("Loading"), explained(f"Cannot read {folder}", "Check its permissions."):
        parts = {name: read_model(saved_file(folder, part.file), folder) for name, part in saved.parts.items()}
        assets = {name: saved_file(folder, name).read_bytes() for name in saved.assets}
    for name, part in saved.parts.items():
        _check_ports(part, parts[name].graph, folder)
    # Each graph has read its own copy of what the data file holds once.
    share_storage(parts.values())
    ports = {name: part.ports for name, part in saved.parts.items()}
    bundle = Bundle(parts, ports, saved.origin, saved.text, saved.record, assets, saved.lossy, saved.forward)
    return _with_inner(bundle, saved, folder), Recipe.load(saved_file(folder, RECIPE))


def write_single_file(bundle: Bundle, file: Path) -> None:
    """The one graph alone, for callers that want no folder. Weights that it does not hold go to `<file>.data`."""
    with progress.task("Saving"), explained(f"Cannot write {file}", "Check the path and the free space."):
        file.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=file.parent) as work:
            model, staging = snapshot(bundle[MODEL]), Path(work)
            data = () if _embeds_weights(bundle) else _write_weights({MODEL: model}, staging, f"{file.name}.data")
            (staging / file.name).write_bytes(ir.to_proto(model).SerializeToString())
            for name in (*data, file.name):
                (staging / name).replace(file.parent / name)


def _with_inner(bundle: Bundle, saved: Manifest, folder: Path) -> Bundle:
    if saved.search is None:
        return bundle
    parts = {name: read_skeleton(saved_file(folder, part.file), bundle[MODEL]) for name, part in saved.inner.items()}
    for name, part in saved.inner.items():
        _check_ports(part, parts[name].graph, folder)
    inner = replace(bundle, parts=parts, ports={name: part.ports for name, part in saved.inner.items()})
    return replace(bundle, search=saved.search, inner=inner)


def _embeds_weights(bundle: Bundle) -> bool:
    if bundle.search is None or bundle.search.external_data:
        return False
    return sum(tensor.nbytes for _, tensor in stored_tensors(bundle[MODEL])) < MOST_EMBEDDED_BYTES


def _file_name(part: str, bundle: Bundle) -> str:
    """The names under which optimum and transformers.js look for the graphs."""
    if len(bundle) == 1:
        return "model.onnx"
    return f"{part}_model_merged.onnx" if bundle.named(part, Role.BRANCH) else f"{part}_model.onnx"


def _write_weights(models: Mapping[str, ir.Model], folder: Path, name: str | None = None) -> tuple[str, ...]:
    """Move the large weights to one data file, each array once, and return the names of the files written."""
    users: dict[tuple[int, ir.DataType], list[tuple[ir.Value, ir.TensorProtocol]]] = {}
    for graph in (graph for model in models.values() for graph in model.graphs()):
        for value, tensor in large_weights(graph):
            users.setdefault((id(tensor.raw), tensor.dtype), []).append((value, tensor))
    if not users:
        return ()
    # A name that no earlier save had, so that a runtime which has that file mapped keeps reading what it expects.
    name = name or f"weights-{secrets.token_hex(4)}.data"
    stored = ir.external_data.convert_tensors_to_external([same[0][1] for same in users.values()], folder, name)
    for same, place in zip(users.values(), stored, strict=True):
        for value, _ in same:
            value.const_value = ir.ExternalTensor(
                name, place.offset, place.length, place.dtype, shape=place.shape, name=str(value.name)
            )
    return (name,)


def _check_ports(part: SavedPart, graph: ir.Graph, folder: Path) -> None:
    present = {value.name for value in (*graph.inputs, *graph.outputs)}
    if absent := [name for name in part.ports if name not in present]:
        raise Error(
            f"{folder / part.file} has no port {absent[0]!r}, which {MANIFEST} lists. "
            "If the file was replaced, load it by its own path."
        )
