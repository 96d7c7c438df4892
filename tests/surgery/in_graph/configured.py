"""Sessions with another generation config, and their files as a user runs them."""

import json
from dataclasses import replace

import numpy as np

import nbtools as nb
from nbtools.session.workspace import Workspace
from tests.models import exported
from tests.surgery.in_graph.loop.files import File
from tests.surgery.in_graph.search_op.searches import feeds_for, loaded

NAME = "generation_config.json"


def with_config(name, **settings):
    """A tiny model whose own generation config has `settings`, and a session on it."""
    model, bundle = nb.tiny(name), exported(name)[1].bundle
    vars(model.generation_config).update(settings)
    saved = json.dumps({**json.loads(bundle.assets[NAME]), **settings}).encode()
    bundle = replace(bundle, assets={**bundle.assets, NAME: saved})
    return model, nb.Session(bundle, Workspace(bundle, model))


def with_facts(session, **spec):
    bundle = replace(session.bundle, spec=replace(session.bundle.text_spec, **spec))
    return nb.Session(bundle, Workspace(bundle, None))


def run_file(session, prompts, new_tokens):
    """A decoder's best sequences from ONNX Runtime alone, with either kind of file."""
    arrays = {name: np.asarray(tensor) for name, tensor in prompts.items()}
    search = session.bundle.search
    if search.step.surgery == "generation_loop":
        return File(session)(**arrays, max_new_tokens=new_tokens)["sequences"]
    runtime, (rows, width) = loaded(session), arrays["input_ids"].shape
    numbers = {"max_length": width + new_tokens, "num_beams": search.settings.get("num_beams")}
    numbers = {name: value for name, value in numbers.items() if value}
    return runtime.run(["sequences"], feeds_for(runtime, **arrays, **numbers))[0].reshape(rows, -1)


def run_snippet(session, folder, monkeypatch, **variables):
    """The printed code on the saved file, with other values for some of its variables."""
    monkeypatch.chdir(session.save(folder))
    lines = [line for line in session.bundle.search.snippet.splitlines() if line.split(" = ")[0] not in variables]
    exec("\n".join(lines), variables)
    return variables["sequences"]
