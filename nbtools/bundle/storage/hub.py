"""Find the ONNX file or the saved folder that a user names, on disk or on the Hugging Face Hub.

From the hub, only what loading reads is downloaded: one graph and its external data, or the files of a saved model.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import onnx_ir as ir

from nbtools.base import progress
from nbtools.base.errors import Error, summarize_error, unknown_name_error
from nbtools.base.paths import as_path, is_hub_id
from nbtools.bundle.storage.manifest import MANIFEST, read_manifest
from nbtools.graph.io.external import DataFiles, lies_within

HUB_PREFIX = "hf://"

_USUAL_FILES = ("model.onnx", "onnx/model.onnx")
_MAX_LISTED = 20


@dataclass(frozen=True)
class ModelLocation:
    """Where an ONNX file or a saved folder lies on this machine."""

    path: Path
    name: str
    """What to call it: the file's or folder's name, with its repository if it came from the hub."""
    data: DataFiles | None = None
    """For a file from the hub, the reader that downloads its external data."""


def locate_model(source: object, file: object = None) -> ModelLocation:
    """Resolve a path, a hub id or an `hf://owner/name/file` address. `file` picks from a folder or a repository."""
    if file is not None:
        file = as_path(file, "file in the repository").as_posix()
    if isinstance(source, str) and source.startswith(HUB_PREFIX):
        *hub_id, inside = (*source.removeprefix(HUB_PREFIX).rstrip("/").split("/", 2), "", "")[:3]
        if not is_hub_id("/".join(hub_id)) or (inside and file):
            raise Error(f"{source} is no address of one model. Write hf://owner/name/onnx/model.onnx, with no file=.")
        return _Repository("/".join(hub_id)).locate(inside or file)
    if isinstance(source, str) and "://" in source:
        raise Error(f"{source} is a URL. Give the hub id and the file, as in nb.load('owner/name', file='model.onnx').")
    path = as_path(source, "saved folder or an .onnx file")
    if isinstance(source, str) and _is_hub_id(source, path, file is not None):
        return _Repository(source).locate(file)
    if file is not None and path.is_file():
        raise Error(f"{path} is a file already. Leave out file=, which picks one from a folder or a hub repository.")
    path = path if file is None else path / file
    return ModelLocation(path, os.fsencode(path.name or Path.cwd().name).decode(errors="replace"))


def _is_hub_id(source: str, path: Path, has_file: bool) -> bool:
    """A name that ends in `.onnx`, or that lies in an existing folder, is more likely a mistyped path."""
    looks_local = path.suffix == ".onnx" or path.parent.is_dir()
    return "/" in source and is_hub_id(source) and not os.path.lexists(path) and (has_file or not looks_local)


class _Repository:
    """A model repository on the hub. Where that cannot be reached, it is what the cache holds of it."""

    def __init__(self, hub_id: str) -> None:
        self._hub_id = hub_id
        self._is_offline = False

    def locate(self, file: str | None) -> ModelLocation:
        with progress.task(f"Downloading {self._hub_id}"):
            files = self._list_files()
            if (manifest := PurePosixPath(file or "", MANIFEST).as_posix()) in files:
                name = f"{self._hub_id}/{file}" if file else self._hub_id
                return ModelLocation(self._download_saved_folder(manifest, files), name)
            file = self._choose_file(file, files)
            # A manifest knows whether parity has failed on this graph.
            for folder in PurePosixPath(file).parents[:2]:
                if (folder / MANIFEST).as_posix() in files:
                    self.download((folder / MANIFEST).as_posix())
            return ModelLocation(self.download(file), f"{self._hub_id}/{file}", _HubDataFiles(self, file, files))

    def download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download  # Takes a third of a second.

        progress.report(file)
        with self._explain_errors(file):
            return Path(hf_hub_download(self._hub_id, file, local_files_only=self._is_offline))

    def _list_files(self) -> set[str]:
        from huggingface_hub import HfApi, errors

        with self._explain_errors("its list of files"):
            try:
                return {each.rfilename for each in HfApi().model_info(self._hub_id).siblings or ()}
            except errors.RepositoryNotFoundError:
                raise
            except Exception:
                if not (files := self._list_cached_files()):
                    raise
                self._is_offline = True
                return files

    def _list_cached_files(self) -> set[str]:
        from huggingface_hub import constants, scan_cache_dir

        cached = scan_cache_dir().repos if Path(constants.HF_HUB_CACHE).is_dir() else ()
        own = (each for each in cached if (each.repo_type, each.repo_id) == ("model", self._hub_id))
        revisions = (revision for each in own for revision in each.revisions if "main" in revision.refs)
        return {file.file_path.relative_to(each.snapshot_path).as_posix() for each in revisions for file in each.files}

    def _choose_file(self, file: str | None, files: set[str]) -> str:
        graphs = sorted(each for each in files if each.endswith(".onnx"))
        where = f"The hub cannot be reached, and the cache of {self._hub_id}" if self._is_offline else self._hub_id
        if file in files:
            return file
        if not graphs:
            advice = "Check the network." if self._is_offline else "A PyTorch checkpoint goes to nb.export."
            raise Error(f"{where} holds no .onnx file. {advice}")
        if file is not None:
            raise Error(f"{where} lacks that file. {unknown_name_error('file', file, graphs)}")
        # The cache may hold only one of many files, which says nothing about which is wanted.
        only = graphs if len(graphs) == 1 and not self._is_offline else []
        if usual := next((each for each in (*_USUAL_FILES, *only) if each in files), None):
            return usual
        more = f", and {len(graphs) - _MAX_LISTED} more" if len(graphs) > _MAX_LISTED else ""
        raise Error(
            f"{where} has no model.onnx. Pick one of its files with file=, or as {HUB_PREFIX}{self._hub_id}/<file>: "
            f"{', '.join(graphs[:_MAX_LISTED])}{more}."
        )

    def _download_saved_folder(self, manifest: str, files: set[str]) -> Path:
        folder = self.download(manifest).parent
        for name in sorted(read_manifest(folder).model_files):
            # Loading names any that is missing.
            if (file := (PurePosixPath(manifest).parent / name).as_posix()) in files:
                self.download(file)
        return folder

    @contextmanager
    def _explain_errors(self, what: str) -> Iterator[None]:
        from huggingface_hub import errors

        no_path = f"{self._hub_id} does not exist in the current folder, {Path.cwd()}"
        try:
            yield
        except errors.GatedRepoError as error:
            advice = "Accept its terms on its page of the hub, and log in with `hf auth login`."
            raise Error(f"{self._hub_id} is gated. {advice}") from error
        except errors.RepositoryNotFoundError as error:
            advice = "Check the path or the hub id. A private repository needs `hf auth login`."
            raise Error(f"{no_path}, and the hub has no such repository. {advice}") from error
        except Exception as error:
            raise Error(
                f"{no_path}, and {what} could not be downloaded from the hub: {summarize_error(error)} "
                "Check the spelling, the network and HF_HUB_OFFLINE."
            ) from error


class _HubDataFiles(DataFiles):
    """Downloads each data file of a graph when its first weight is read."""

    def __init__(self, repository: _Repository, graph_file: str, files: set[str]) -> None:
        super().__init__()
        self._repository = repository
        self._folder = PurePosixPath(graph_file).parent
        self._not_downloaded = set(files)

    def read(self, tensor: ir.ExternalTensor, folder: Path, model_file: Path | None = None) -> ir.TensorProtocol:
        location = os.fspath(tensor.location)
        if (file := (self._folder / location).as_posix()) in self._not_downloaded and lies_within(
            location, folder, None
        ):
            self._repository.download(file)
            self._not_downloaded.remove(file)
        return super().read(tensor, folder, model_file)
