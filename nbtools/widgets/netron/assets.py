"""The files that run in the browser: Netron's, read from the installed package, and those beside this one."""

from __future__ import annotations

import gzip
import json
import re
from functools import cache
from importlib import metadata, resources
from pathlib import Path

from nbtools.base.errors import explain_errors

# Never `browser.js` or `index.js`: they hold analytics, and an update prompt that locks a viewer 180 days old.
_MODULES = "view base grapher dagre zip onnx onnx-proto protobuf text flatbuffers json".split()  # noqa: SIM905


def own_file(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def script(*names: str) -> str:
    """Our modules, each after those it imports, as one. A widget and an offline file have no URL to import from."""
    return "\n".join(re.sub(r'^import .* from "\./.*";\n', "", own_file(name), flags=re.M) for name in names)


def packed(data: object) -> bytes:
    """What `unpack` in viewer.js reads."""
    return gzip.compress(json.dumps(data, separators=(",", ":")).encode(), compresslevel=6, mtime=0)


@cache
def netron_bundle() -> bytes:
    """Everything that a frame needs, about 400 kB."""
    with explain_errors(
        "Netron's files cannot be read", "Install a version that fits: pip install 'netron>=9.3,<9.4'."
    ):
        package = metadata.distribution("netron")

        def read(name: str) -> str:
            return Path(str(package.locate_file(f"netron/{name}"))).read_text(encoding="utf-8")

        page = read("index.html")
        return packed(
            {
                "version": package.version,
                "modules": {name: _bare_imports(read(f"{name}.js")) for name in _MODULES},
                "operators": _without_examples(read("onnx-metadata.json")),
                "style": "\n".join([read("grapher.css"), _inner(page, "style"), own_file("frame.css")]),
                "body": _inner(page, "body"),
                "frame": own_file("frame.js"),
            }
        )


def _bare_imports(source: str) -> str:
    """Relative names do not resolve from a blob, so an import map supplies bare ones."""
    return re.sub(r"(from |import\()'\./([\w-]+)\.js'", r"\1'netron/\2'", source)


def _without_examples(operators: str) -> str:
    slim = [{key: value for key, value in entry.items() if key != "examples"} for entry in json.loads(operators)]
    return json.dumps(slim, separators=(",", ":"))


def _inner(page: str, tag: str) -> str:
    return "\n".join(re.findall(rf"<{tag}[^>]*>(.*?)</{tag}>", page, flags=re.S))
