"""Save a bundle and its recipe as a folder. docs/formats.md describes the result."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error, explain_errors
from nbtools.base.paths import hash_file
from nbtools.bundle import recipe
from nbtools.bundle.bundle import MODEL, Bundle
from nbtools.bundle.documents import to_json
from nbtools.bundle.recipe import RECIPE, Recipe
from nbtools.bundle.roles import Role
from nbtools.bundle.specs import ForwardSpec, TextSpec
from nbtools.bundle.storage import manifest
from nbtools.bundle.storage.assets import without_local_paths
from nbtools.bundle.storage.identity import Lineage
from nbtools.bundle.storage.leftovers import find_retained_data
from nbtools.bundle.storage.manifest import MANIFEST, FailedParity, Manifest, SavedPart, find_manifest, hash_manifest
from nbtools.bundle.storage.overwriting import PlannedSave, check_nothing_is_lost
from nbtools.bundle.storage.skeletons import build_skeletons, name_skeleton_file
from nbtools.bundle.storage.stamps import DATA_KEY, STAMP_KEY
from nbtools.bundle.storage.transaction import replacing
from nbtools.graph.io.local_paths import remove_local_paths
from nbtools.graph.io.writing import fits_a_protobuf, move_weights, serialize_model
from nbtools.graph.snapshot import snapshot


def save_bundle(
    bundle: Bundle,
    steps: Recipe,
    folder: Path,
    lineage: Lineage,
    failures: Sequence[FailedParity],
    states: Sequence[tuple[Recipe, Bundle]],
    *,
    overwrite: bool,
) -> None:
    """Save `bundle` and its recipe `steps` to `folder`, all or nothing.

    `states` are all the bundles in the session's history. Replacing a save of one of them loses nothing.
    """
    advice = "An earlier save there is untouched. Check the path, its permissions and the free space."
    with progress.task("Saving"), explain_errors(f"Cannot save to {folder}", advice):
        _check_is_folder(folder)
        graphs = [_choose_file_name(part, bundle) for part in bundle]
        save = PlannedSave(bundle, lineage, graphs, _serialize_small_files(bundle, steps), states)
        with replacing(folder, lambda: None if overwrite else check_nothing_is_lost(folder, save)) as staging:
            contents = _write_files(save, staging)
            earlier = find_manifest(folder)
            retained = find_retained_data(folder, earlier, save.files) if earlier else ()
            _write_manifest(replace(contents, retained=tuple(sorted(retained)), failures=tuple(failures)), staging)


def write_single_file(bundle: Bundle, file: Path, data_name: str = "weights.data") -> int | None:
    """Write a single file's graph alone. Weights that it does not embed go beside it; return their checksum."""
    return _write_graphs(bundle, {MODEL: file.name}, file.with_name(data_name)).get(data_name)


def _check_is_folder(folder: Path) -> None:
    if not folder.is_dir() and (folder.exists() or folder.suffix == ".onnx"):
        raise Error(
            f"save() writes a folder, with the .onnx file inside it, and {folder} is the name of a file. "
            "Give the name of a folder."
        )


def _serialize_small_files(bundle: Bundle, steps: Recipe) -> dict[str, bytes]:
    inner = {part: _strip_local_metadata(model) for part, model in (bundle.inner or {}).items()}
    return {
        **(build_skeletons(inner, bundle[MODEL]) if inner else {}),
        **{name: without_local_paths(name, content) for name, content in bundle.assets.items()},
        RECIPE: to_json(steps, recipe.FORMAT),
    }


def _write_files(save: PlannedSave, folder: Path) -> Manifest:
    """Write all files except the manifest, and return the manifest."""
    bundle = save.bundle
    names = dict(zip(bundle, save.graphs, strict=True))
    inner = bundle.inner.parts if bundle.inner else {}
    # A name that no earlier save had, so that a runtime which has that file mapped keeps reading what it expects.
    checksums = _write_graphs(bundle, names, folder / f"weights-{secrets.token_hex(4)}.data")
    for name, content in save.contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return Manifest(
        parts={part: SavedPart(names[part], dict(bundle.ports.get(part, {}))) for part in bundle},
        data=tuple(checksums),
        assets=tuple(bundle.assets),
        origin=bundle.origin,
        text=bundle.spec if isinstance(bundle.spec, TextSpec) else None,
        record=bundle.record,
        lossy=bundle.lossy,
        forward=bundle.spec if isinstance(bundle.spec, ForwardSpec) else None,
        search=bundle.search,
        inner={part: SavedPart(name_skeleton_file(part), dict(bundle.inside.ports[part])) for part in inner},
        cache=bundle.inside.cache,
        checksums=checksums,
        fingerprint=save.lineage.fingerprint,
        digests={name: hash_file(folder / name) for name in sorted(save.files)},
        edits={name: digest for name, digest in sorted(save.lineage.edits.items()) if name in (*save.files, MANIFEST)},
    )


def _write_manifest(contents: Manifest, folder: Path) -> None:
    digests = {**contents.digests, MANIFEST: hash_manifest(to_json(contents, manifest.FORMAT))}
    (folder / MANIFEST).write_bytes(to_json(replace(contents, digests=digests), manifest.FORMAT))


def _write_graphs(bundle: Bundle, names: Mapping[str, str], data: Path) -> dict[str, int]:
    """Write each graph under its name, beside `data`. Return that file's name and checksum, if it got any weight."""
    graphs = {names[part]: _strip_local_metadata(model) for part, model in bundle.items()}
    checksum = None if embeds_weights(bundle) else move_weights(graphs.values(), data)
    for name, model in graphs.items():
        data.with_name(name).write_bytes(serialize_model(model))
    return {} if checksum is None else {data.name: checksum}


def _strip_local_metadata(model: ir.Model) -> ir.Model:
    remove_local_paths(copy := snapshot(model))
    # These were true of the file that the graph was read from.
    for key in (STAMP_KEY, DATA_KEY):
        copy.metadata_props.pop(key, None)
    return copy


def embeds_weights(bundle: Bundle) -> bool:
    """Whether the weights are saved inside the `.onnx` file, as those of a single file under 2 GB are."""
    return bundle.search is not None and not bundle.search.external_data and fits_a_protobuf(bundle[MODEL])


def _choose_file_name(part: str, bundle: Bundle) -> str:
    """Return the name under which optimum and transformers.js look for the graph."""
    if len(bundle) == 1:
        return "model.onnx"
    return f"{part}_model_merged.onnx" if bundle.named(part, Role.BRANCH) else f"{part}_model.onnx"
