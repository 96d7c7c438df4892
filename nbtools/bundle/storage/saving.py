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
from nbtools.bundle.specs import ForwardSpec, TextSpec
from nbtools.bundle.storage import manifest
from nbtools.bundle.storage.assets import without_local_paths
from nbtools.bundle.storage.folder_plan import FolderPlan, choose_card_name
from nbtools.bundle.storage.identity import Lineage
from nbtools.bundle.storage.leftovers import find_retained_data
from nbtools.bundle.storage.manifest import (
    MANIFEST,
    FailedParity,
    Manifest,
    SavedPart,
    SavedPrecision,
    find_manifest,
    hash_manifest,
)
from nbtools.bundle.storage.overwriting import PlannedSave, check_nothing_is_lost, is_same_model
from nbtools.bundle.storage.skeletons import build_skeletons, name_skeleton_file
from nbtools.bundle.storage.stamps import DATA_KEY, STAMP_KEY
from nbtools.bundle.storage.transaction import replacing
from nbtools.graph.analysis.runtime_version import find_lowest_runtime
from nbtools.graph.io.local_paths import remove_local_paths
from nbtools.graph.io.writing import fits_a_protobuf, move_weights, serialize_model
from nbtools.graph.snapshot import snapshot


def save_bundle(
    bundle: Bundle,
    steps: Recipe,
    folder: Path,
    plan: FolderPlan,
    lineage: Lineage,
    failures: Sequence[FailedParity],
    states: Sequence[tuple[Recipe, Bundle]],
    *,
    overwrite: bool,
) -> None:
    """Save `bundle` and its recipe `steps` to `folder`, all or nothing.

    `states` are all the bundles in the session's history. Replacing a save of one of them loses nothing.
    """

    def prepare() -> PlannedSave:
        earlier = find_manifest(folder)
        is_same = earlier is not None and is_same_model(earlier, bundle, lineage)
        precisions = _list_precisions(folder, earlier if is_same else None, plan)
        card = choose_card_name(folder, earlier, overwrite)
        contents = _serialize_small_files(bundle, steps, plan.write_files(precisions))
        contents[card] = plan.write_card(precisions).encode(errors="backslashreplace")
        graphs, data = list(plan.graph_files.values()), list((plan.data_files or {}).values())
        save = PlannedSave(bundle, lineage, graphs, contents, states, card, data, precisions)
        if not overwrite:
            check_nothing_is_lost(folder, save)
        return save

    advice = "An earlier save there is untouched. Check the path, its permissions and the free space."
    with progress.task("Saving"), explain_errors(f"Cannot save to {folder}", advice):
        if folder.exists() and not folder.is_dir():
            raise Error(f"{folder} is a file. Give the name of a folder, or one that ends in .onnx.")
        with replacing(folder, prepare) as (staging, save):
            contents = replace(_write_files(save, plan, staging), failures=tuple(failures))
            if earlier := find_manifest(folder):
                contents = _add_what_stays(contents, earlier, save, folder)
            _write_manifest(contents, staging)


def write_single_file(bundle: Bundle, file: Path, data_name: str = "weights.data") -> int | None:
    """Write a bundle's only graph. Weights that it does not embed go beside it; return their checksum."""
    (model,) = bundle.values()
    return _write_graphs({file: model}, None if can_embed_weights(bundle) else file.with_name(data_name))


def can_embed_weights(bundle: Bundle) -> bool:
    """Whether the weights may be saved inside the `.onnx` file: they are under 2 GB, and no data file was asked for."""
    return not (bundle.search and bundle.search.external_data) and all(map(fits_a_protobuf, bundle.values()))


def _list_precisions(folder: Path, earlier: Manifest | None, plan: FolderPlan) -> dict[str, SavedPrecision]:
    """List what the folder will hold, if it has an `earlier` save of this model. A deleted precision is dropped."""
    if plan.precision is None:
        return {}
    others = earlier.precisions if earlier and earlier.target.name == plan.target.name else {}
    whole = {name: each for name, each in others.items() if all((folder / file).exists() for file in each.graphs)}
    return whole | dict([plan.precision])


def _serialize_small_files(bundle: Bundle, steps: Recipe, for_target: Mapping[str, bytes]) -> dict[str, bytes]:
    inner = {part: _strip_local_metadata(model) for part, model in (bundle.inner or {}).items()}
    return {
        **(build_skeletons(inner, bundle[MODEL]) if inner else {}),
        **{name: without_local_paths(name, content) for name, content in {**bundle.assets, **for_target}.items()},
        RECIPE: to_json(steps, recipe.FORMAT),
    }


def _write_files(save: PlannedSave, plan: FolderPlan, folder: Path) -> Manifest:
    """Write all files except the manifest, and return the manifest."""
    bundle = save.bundle
    inner = bundle.inner.parts if bundle.inner else {}
    for name in save.files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    with save.lineage.prepare_fingerprint():
        checksums = _write_all_graphs(bundle, plan, folder)
    for name, content in save.contents.items():
        (folder / name).write_bytes(content)
    manifest = Manifest(
        parts={part: SavedPart(plan.graph_files[part], dict(bundle.ports.get(part, {}))) for part in bundle},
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
        digests={name: hash_file(folder / name) for name in sorted(save.files - set(save.data))},
        edits={name: digest for name, digest in sorted(save.lineage.edits.items()) if name in (*save.files, MANIFEST)},
        card=save.card,
        lowest_runtime=find_lowest_runtime(bundle.values()).version,
        parity=plan.parity,
        precisions=dict(save.precisions),
    )
    return replace(manifest, target=replace(plan.target, files=tuple(sorted(save.contents.keys() - manifest.files))))


def _add_what_stays(contents: Manifest, earlier: Manifest, save: PlannedSave, folder: Path) -> Manifest:
    """Carry over the records of the files that stay in place: other precisions, and data that another graph reads."""
    retained = find_retained_data(folder, earlier, save.files, save.kept) - save.kept - save.files
    return replace(
        contents,
        retained=tuple(sorted(retained)),
        checksums={name: each for name, each in earlier.checksums.items() if name in save.kept} | contents.checksums,
        digests={name: each for name, each in earlier.digests.items() if name in save.kept} | contents.digests,
        edits={name: each for name, each in earlier.edits.items() if name in save.kept} | contents.edits,
    )


def _write_manifest(contents: Manifest, folder: Path) -> None:
    digests = {**contents.digests, MANIFEST: hash_manifest(to_json(contents, manifest.FORMAT))}
    (folder / MANIFEST).write_bytes(to_json(replace(contents, digests=digests), manifest.FORMAT))


def _write_all_graphs(bundle: Bundle, plan: FolderPlan, folder: Path) -> dict[str, int]:
    """Write the graphs and their weights, and return the checksum of each data file by its name."""
    groups: list[tuple[list[str], str | None]]
    if plan.data_files is not None:
        groups = [([part], plan.data_files.get(part)) for part in bundle]
    elif bundle.search and can_embed_weights(bundle):
        groups = [(list(bundle), None)]
    else:
        # A name that no earlier save had, so that a runtime which has that file mapped keeps reading what it expects.
        groups = [(list(bundle), f"weights-{secrets.token_hex(4)}.data")]
    checksums = {}
    for parts, data in groups:
        graphs = {folder / plan.graph_files[part]: bundle[part] for part in parts}
        if (checksum := _write_graphs(graphs, folder / data if data else None)) is not None and data:
            checksums[data] = checksum
    return checksums


def _write_graphs(graphs: Mapping[Path, ir.Model], data: Path | None) -> int | None:
    """Write each graph to its file, and their weights to `data` if it is given. Return its checksum if it got any."""
    copies = {file: _strip_local_metadata(model) for file, model in graphs.items()}
    checksum = None if data is None else move_weights(copies.values(), data)
    for file, model in copies.items():
        file.write_bytes(serialize_model(model))
    return checksum


def _strip_local_metadata(model: ir.Model) -> ir.Model:
    remove_local_paths(copy := snapshot(model))
    # These were true of the file that the graph was read from.
    for key in (STAMP_KEY, DATA_KEY):
        copy.metadata_props.pop(key, None)
    return copy
