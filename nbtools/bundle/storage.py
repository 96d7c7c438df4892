"""A bundle and its recipe as a folder. docs/formats.md describes the result."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error, explained
from nbtools.bundle import manifest, recipe
from nbtools.bundle.assets import without_local_paths
from nbtools.bundle.bundle import MODEL, Bundle
from nbtools.bundle.documents import to_json
from nbtools.bundle.manifest import MANIFEST, Manifest, SavedPart
from nbtools.bundle.recipe import RECIPE, Recipe
from nbtools.bundle.roles import Role
from nbtools.bundle.skeletons import skeleton_file, skeletons
from nbtools.bundle.transaction import replacing
from nbtools.graph.anonymous import remove_local_paths
from nbtools.graph.snapshot import snapshot
from nbtools.graph.writing import fits_a_protobuf, move_weights, serialized


def save_bundle(bundle: Bundle, steps: Recipe, folder: Path) -> None:
    advice = "An earlier save there is untouched. Check the path, its permissions and the free space."
    with progress.task("Saving"), explained(f"Cannot save to {folder}", advice):
        _check_is_folder(folder)
        with replacing(folder) as staging:
            _write(bundle, steps, staging)


def write_single_file(bundle: Bundle, file: Path) -> None:
    """The one graph alone, for callers that want no folder. Weights that it does not hold go to `<file>.data`."""
    with progress.task("Saving"), explained(f"Cannot write {file}", "Check the path and the free space."):
        file.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=file.parent) as work:
            staging = Path(work)
            data = _write_graphs(bundle, {MODEL: file.name}, staging / f"{file.name}.data")
            for name in (*data, file.name):
                (staging / name).replace(file.parent / name)


def _check_is_folder(folder: Path) -> None:
    if not folder.is_dir() and (folder.exists() or folder.suffix == ".onnx"):
        raise Error(
            f"save() writes a folder, with the .onnx file inside it, and {folder} is the name of a file. "
            "Give the name of a folder."
        )


def _write(bundle: Bundle, steps: Recipe, folder: Path) -> None:
    names, inner = {part: _file_name(part, bundle) for part in bundle}, bundle.inner.parts if bundle.inner else {}
    # A name that no earlier save had, so that a runtime which has that file mapped keeps reading what it expects.
    checksums = _write_graphs(bundle, names, folder / f"weights-{secrets.token_hex(4)}.data")
    contents = Manifest(
        parts={part: SavedPart(names[part], dict(bundle.ports.get(part, {}))) for part in bundle},
        data=tuple(checksums),
        assets=tuple(bundle.assets),
        origin=bundle.origin,
        text=bundle.text,
        record=bundle.record,
        lossy=bundle.lossy,
        forward=bundle.forward,
        search=bundle.search,
        inner={part: SavedPart(skeleton_file(part), dict(bundle.inside.ports[part])) for part in inner},
        checksums=checksums,
    )
    files = {
        **(skeletons({part: _shareable(inner[part]) for part in inner}, bundle[MODEL]) if inner else {}),
        **{name: without_local_paths(name, content) for name, content in bundle.assets.items()},
        RECIPE: to_json(steps, recipe.FORMAT),
        MANIFEST: to_json(contents, manifest.FORMAT),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _write_graphs(bundle: Bundle, names: Mapping[str, str], data: Path) -> dict[str, int]:
    """Each part under its name, beside `data`. Returns that file's name and checksum, if any weight went there."""
    graphs = {names[part]: _shareable(model) for part, model in bundle.items()}
    checksum = None if _embeds_weights(bundle) else move_weights(graphs.values(), data)
    for name, model in graphs.items():
        data.with_name(name).write_bytes(serialized(model))
    return {} if checksum is None else {data.name: checksum}


def _shareable(model: ir.Model) -> ir.Model:
    remove_local_paths(copy := snapshot(model))
    return copy


def _embeds_weights(bundle: Bundle) -> bool:
    return bundle.search is not None and not bundle.search.external_data and fits_a_protobuf(bundle[MODEL])


def _file_name(part: str, bundle: Bundle) -> str:
    """The names under which optimum and transformers.js look for the graphs."""
    if len(bundle) == 1:
        return "model.onnx"
    return f"{part}_model_merged.onnx" if bundle.named(part, Role.BRANCH) else f"{part}_model.onnx"
