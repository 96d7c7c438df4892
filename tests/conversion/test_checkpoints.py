"""Checkpoints that cannot or may not be read, as folders and on a mock hub."""

import json
import logging.handlers
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
import transformers
from safetensors.torch import load_file

import nbtools as nb
from nbtools.base import memory
from nbtools.conversion.loading.assets import OWN_PROCESSOR
from nbtools.conversion.loading.checkpoints import explain_load_errors
from tests.checkpoints import pytorch_model


def saved(name, folder):
    model = nb.tiny(name)
    model.save_pretrained(str(folder))
    if processor := getattr(model, OWN_PROCESSOR, None):
        processor.save_pretrained(folder)
    return folder


def loaded(source, **options):
    return nb.stepwise(source, **options).next().result


def edit(file, **changes):
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def as_pointer(file):
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", os.remove, "has no config.json"),
        ("config.json", cut, r"config\.json is damaged"),
        ("config.json", lambda file: edit(file, model_type="gpt9"), "gpt9"),
        ("config.json", lambda file: edit(file, n_layer=4), r"no weights for transformer\.h\.3"),
        ("config.json", lambda file: edit(file, vocab_size=300), r"wte\.weight is \[259, 32\] there.*\[300, 32\]"),
        ("config.json", lambda file: edit(file, vocab_size=10**12), r"parameters, with the later steps .* of memory"),
        ("generation_config.json", cut, r"generation_config\.json is damaged"),
        ("tokenizer.json", cut, r"tokenizer\.json is damaged"),
        ("tokenizer.json", lambda file: edit(file, model=None), "Cannot load the processor of"),
        ("model.safetensors", os.remove, r"no file named model\.safetensors"),
        ("model.safetensors", cut, "damaged or cut short"),
        ("model.safetensors", as_pointer, "git lfs pull"),
    ],
)
def test_a_damaged_folder_names_its_fault(file, damage, message, tmp_path):
    damage(saved("gpt2", tmp_path) / file)
    with pytest.raises(nb.Error, match=message):
        loaded(tmp_path)


def test_the_folder_above_a_checkpoint_points_to_it(tmp_path):
    saved("gpt2", tmp_path / "checkpoint-500")
    with pytest.raises(nb.Error, match=r"Did you mean .*checkpoint-500"):
        loaded(tmp_path)


def test_unused_weights_are_a_note_and_nothing_is_printed(tmp_path, capfd, caplog, monkeypatch):
    edit(saved("gpt2", tmp_path) / "config.json", n_layer=2)
    monkeypatch.setattr(transformers.utils.logging, "_tqdm_active", True)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    capfd.readouterr()
    (note,) = loaded(tmp_path).notes
    assert note.startswith("GPT2LMHeadModel does not use the checkpoint's transformer.h.2.")
    assert "Loading weights" not in "".join(capfd.readouterr())
    assert "LOAD REPORT" not in caplog.text


def test_only_harmless_remarks_of_transformers_are_held_back(monkeypatch):
    heard, logger = logging.handlers.BufferingHandler(9), logging.getLogger("transformers")
    monkeypatch.setattr(logger, "handlers", [heard])
    with explain_load_errors("a model"):
        logger.warning("They differ, so we will NOT tie them.")
        logger.warning("The tokenizer is odd.")
    assert ([record.msg for record in heard.buffer], heard.filters) == (["The tokenizer is odd."], [])


def test_sentence_transformers_gets_no_random_weights_either(tmp_path):
    edit(saved("sentence-transformers", tmp_path) / "config.json", num_hidden_layers=4)
    with pytest.raises(nb.Error, match=r"no weights for encoder\.layer\.3"):
        loaded(tmp_path)


def test_a_live_model_with_no_room_for_its_copy_is_refused(monkeypatch):
    model = nb.tiny("gpt2")
    monkeypatch.setattr(memory, "LITTLE", 0)
    monkeypatch.setattr(memory, "free_memory", lambda: 1000)
    with pytest.raises(nb.Error, match=r"Exporting this GPT2LMHeadModel .* needs about"):
        loaded(model)


def own_model(folder):
    edit(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Own", "AutoModel": "own.Own"})


def own_tokenizer(folder):
    edit(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})


def own_image_processor(folder):
    edit(folder / "preprocessor_config.json", image_processor_type="Own", auto_map={"AutoProcessor": "own.Own"})


def own_module(folder):
    *modules, last = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {**last, "type": "own.Own"}]))


def with_code(name, point_at_it, tmp_path):
    folder, witness = saved(name, tmp_path / "checkpoint"), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(witness)!r}, 'w').close()\n")
    point_at_it(folder)
    return folder, witness


@pytest.mark.parametrize(
    ("name", "point_at_it"),
    [
        ("gpt2", own_model),
        ("resnet", own_image_processor),
        ("sentence-transformers", own_model),
        ("sentence-transformers", own_module),
    ],
)
def test_a_checkpoints_own_code_runs_only_when_trusted(name, point_at_it, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    folder, witness = with_code(name, point_at_it, tmp_path)
    with pytest.raises(nb.Error, match=r"code of its own.*trust_remote_code=True"):
        loaded(folder)
    assert not witness.exists()
    # The file has no class, so the load fails once it has run.
    try:
        with pytest.raises(nb.Error):
            loaded(folder, trust_remote_code=True)
    finally:
        for module in [module for module in sys.modules if module.startswith("transformers_modules")]:
            del sys.modules[module]
    assert witness.exists()


def test_a_named_processors_own_code_does_not_run(tmp_path):
    folder, witness = with_code("llama", own_tokenizer, tmp_path)
    (folder / "config.json").unlink()
    with pytest.raises(nb.Error, match="Cannot load the processor"):
        loaded(nb.tiny("llama"), processor=folder)
    assert not witness.exists()


def test_the_reference_for_parity_never_runs_a_checkpoints_code(tmp_path):
    folder, witness = with_code("gpt2", own_model, tmp_path)
    with pytest.raises(nb.Error, match="pass it as reference="):
        pytorch_model(folder, "text-generation")
    assert not witness.exists()


@pytest.mark.parametrize(("name", "within"), [("gpt2", ""), ("sentence-transformers", "2_Dense")])
def test_a_pickle_runs_no_code(name, within, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    file = saved(name, tmp_path / "checkpoint") / within / "model.safetensors"
    torch.save({**load_file(file), "extra": MakesAFolder()}, file.with_name("pytorch_model.bin"))
    file.unlink()
    with pytest.raises(nb.Error, match="could run code"):
        loaded(tmp_path / "checkpoint")
    assert not (tmp_path / "ran").exists()


class Hub(BaseHTTPRequestHandler):
    """Refuses each model with the error code that is its name."""

    def do_HEAD(self):
        code = self.path.partition("/mock/")[2].partition("/")[0]
        self.send_response(403 if code == "GatedRepo" else 404)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


_ASKING = """
import huggingface_hub.constants, nbtools as nb
for name in ("GatedRepo", "RepoNotFound", "RevisionNotFound", "offline"):
    huggingface_hub.constants.HF_HUB_OFFLINE = name == "offline"
    try:
        nb.export(f"mock/{name}")
    except nb.Error as error:
        print(error)
"""


def test_each_refusal_of_the_hub_has_its_own_advice(tmp_path):
    """In a process of its own, since the hub's client reads its address once."""
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        plain = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        mock = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
        asked = subprocess.run([sys.executable, "-c", _ASKING], env=plain | mock, capture_output=True, text=True)
        hub.shutdown()
    causes = ["it is gated", "the hub has no such model", "no such revision", "the hub cannot be reached"]
    lines = asked.stdout.splitlines()
    assert [cause in line for cause, line in zip(causes, lines, strict=False)] == [True] * 4, asked
