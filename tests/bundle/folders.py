"""The kept folders of format 1, and ways to look at and edit a copy of one."""

import json
import shutil
from pathlib import Path

import nbtools as nb

FORMAT_1 = Path(__file__).parent / "format_1"
KINDS = FORMAT_1.with_name("format_1_kinds")
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 90387606\n"


def folder_of(name):
    return FORMAT_1 if name == "decoder" else KINDS / name


def kept(name):
    return nb.load(folder_of(name))


def copy_of(name, parent):
    return shutil.copytree(folder_of(name), parent / name)


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))


def is_same_model(folder, session):
    loaded = nb.load(folder)
    records = [(each.recipe, each.bundle.assets, each.bundle.ports, each.bundle.search) for each in (loaded, session)]
    return records[0] == records[1] and not nb.diff(session, loaded)
