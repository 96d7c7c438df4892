"""Load the code that runs in the browser: Netron's from the installed package, and ours from this folder."""

from __future__ import annotations

import gzip
import json
import re
from functools import cache
from importlib import metadata, resources
from pathlib import Path

from nbtools.base.errors import explain_errors
from nbtools.widgets.scripts import bundle_script

# Never `browser.js` or `index.js`: they hold analytics, and an update prompt that locks a viewer 180 days old.
_MODULES = "view base grapher dagre zip onnx onnx-proto protobuf text flatbuffers json".split()  # noqa: SIM905


def read_asset(name: str) -> str:
    """Read a file, by its path from this folder."""
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def pack_json(data: object) -> bytes:
    """Serialize `data` as gzipped JSON, which `unpack` in viewer.js reads."""
    return gzip.compress(json.dumps(data, separators=(",", ":")).encode(), compresslevel=6, mtime=0)


@cache
def netron_bundle() -> bytes:
    """Pack everything that the iframe needs to run Netron, which is about 400 kB."""
    with explain_errors(
        "Netron's files cannot be read", "Install a version that fits: pip install 'netron>=9.3,<9.4'."
    ):
        package = metadata.distribution("netron")

        def read(name: str) -> str:
            return Path(str(package.locate_file(f"netron/{name}"))).read_text(encoding="utf-8")

        page = read("index.html")
        return pack_json(
            {
                "version": package.version,
                "modules": {name: _rewrite_imports(read(f"{name}.js")) for name in _MODULES},
                "operators": _strip_examples(read("onnx-metadata.json")),
                "style": "\n".join([read("grapher.css"), _extract_tag(page, "style"), read_asset("frame.css")]),
                "body": _extract_tag(page, "body"),
                "frame": bundle_script("netron/frame.js"),
            }
        )


def _rewrite_imports(source: str) -> str:
    """Turn relative imports, which do not resolve from a blob URL, into bare names for the import map."""
    return re.sub(r"(from |import\()'\./([\w-]+)\.js'", r"\1'netron/\2'", source)


def _strip_examples(operators: str) -> str:
    slim = [{key: value for key, value in entry.items() if key != "examples"} for entry in json.loads(operators)]
    return json.dumps(slim, separators=(",", ":"))


def _extract_tag(page: str, tag: str) -> str:
    return "\n".join(re.findall(rf"<{tag}[^>]*>(.*?)</{tag}>", page, flags=re.S))
