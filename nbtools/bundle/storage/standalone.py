"""Write one .onnx file with no saved folder around it. It is staged first, so that it can be tested before it lands."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from nbtools.base import progress
from nbtools.base.errors import Error, explain_errors
from nbtools.base.paths import OverwriteError
from nbtools.bundle.bundle import Bundle
from nbtools.bundle.storage.manifest import checksum_file
from nbtools.bundle.storage.saving import can_embed_weights, write_single_file
from nbtools.bundle.storage.stamps import DATA_KEY, MODEL_STAMP, encode_metadata
from nbtools.graph.io.data_usage import find_data_in_use

_TAIL_BYTES = 1024


@dataclass(frozen=True)
class StandaloneFile:
    """The destination of such a file."""

    path: Path
    fingerprint: str
    """The fingerprint of the model that the file is made from."""
    overwrite: bool = False

    def check(self) -> None:
        """Raise if the file exists, unless it was written for the same model and is unedited since."""
        if self.overwrite:
            return
        with self._explain_write_errors():
            MODEL_STAMP.check(self.path, self.fingerprint)
            if self.path.is_symlink():
                raise OverwriteError(f"This would replace the link {self.path}.", "file")

    def write(self, bundle: Bundle) -> None:
        with self.stage(bundle) as draft:
            self.commit(draft)

    @contextmanager
    def stage(self, bundle: Bundle) -> Iterator[Path]:
        """Write the file to a temporary folder and yield its path. It is deleted unless it is committed."""
        self.check()
        with self._explain_write_errors():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            work = TemporaryDirectory(prefix=".nbtools-", dir=self.path.parent, ignore_cleanup_errors=True)
        with work:
            draft = Path(work.name, "new", self.path.name)
            with progress.task("Saving"), self._explain_write_errors():
                draft.parent.mkdir()
                if can_embed_weights(bundle):
                    write_single_file(bundle, draft)
                elif (checksum := write_single_file(bundle, draft, data := self._choose_data_name())) is not None:
                    with draft.open("ab") as stream:
                        stream.write(encode_metadata(DATA_KEY, f"{data} {checksum:08x}"))
                MODEL_STAMP.append(draft, self.fingerprint)
            yield draft

    def commit(self, draft: Path) -> list[Path]:
        """Move the staged file into place, and return its data file if any. An error or interrupt rolls back."""
        self.check()
        with self._explain_write_errors():
            folder, old = self.path.parent, draft.parent.with_name("old")
            data = [file.name for file in draft.parent.iterdir() if file != draft]
            stale = self._find_own_data() - set(data)
            stale -= find_data_in_use(folder, stale, [self.path.name])
            # The earlier graph leaves before its weights do, so that not even a kill pairs it with other ones.
            taken = [name for name in data if os.path.lexists(folder / name)]
            leaving = [self.path.name, *taken] if taken and os.path.lexists(self.path) else taken
            old.mkdir()
            moves = [(folder / name, old / name) for name in leaving]
            _move_all([*moves, *((draft.with_name(name), folder / name) for name in data), (draft, self.path)])
            for name in stale:
                (folder / name).unlink()
        return [folder / name for name in data]

    def _choose_data_name(self) -> str:
        usual = self.path.with_name(f"{self.path.name}.data")
        if usual.is_dir():
            raise Error(f"The weights cannot be written to {usual}: it is a folder. Choose another name.")
        if find_data_in_use(usual.parent, [usual.name], [self.path.name]):
            return f"{self.path.name}.{secrets.token_hex(4)}.data"
        if os.path.lexists(usual) and not self.overwrite and usual.name not in self._find_own_data():
            raise OverwriteError(f"This would overwrite {usual}, which nbtools did not write as it is.", "file")
        return usual.name

    def _find_own_data(self) -> set[str]:
        """Find the data file that was written with the earlier file, if it is unedited."""
        if not self.path.is_file():
            return set()
        with self.path.open("rb") as stream:
            stream.seek(max(0, self.path.stat().st_size - _TAIL_BYTES))
            tail = stream.read()
        entry = rb"(%s(?:\.[0-9a-f]{8})?\.data) ([0-9a-f]{8})" % re.escape(os.fsencode(self.path.name))
        recorded = {self.path.with_name(os.fsdecode(name)): int(crc, 16) for name, crc in re.findall(entry, tail)}
        return {file.name for file, crc in recorded.items() if file.is_file() and checksum_file(file) == crc}

    def _explain_write_errors(self) -> AbstractContextManager[None]:
        return explain_errors(f"Cannot write {self.path}", "Check the path and the free space.")


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Make all the moves, or roll them back."""
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            source.replace(target)
    except BaseException:
        # Once the last file has moved, the save is whole.
        if os.path.lexists(moves[-1][0]):
            for source, target in reversed(begun):
                if not os.path.lexists(source):
                    target.replace(source)
        raise
