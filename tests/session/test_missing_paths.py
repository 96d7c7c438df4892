"""Wherever a model or a file is named, a relative path that does not exist is called that."""

import pytest

import nbtools as nb
from tests.models import exported

CALLS = {
    "export": nb.export,
    "load": nb.load,
    "view": nb.view,
    "processor": lambda path: nb.stepwise(exported("gpt2")[0], processor=path).next(),
    "reference": lambda path: exported("gpt2")[1].parity(reference=path),
    "audio": lambda path: exported("whisper")[1].generate(path),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("path", ["out/models/gpt2", "my model", "runs/a--b", "out/gpt2/", "out\\gpt2", "model.onnx"])
def test_a_name_that_the_hub_would_refuse_is_a_missing_path(call, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(nb.Error, match=r"does not exist\. Check the path; the current folder is") as caught:
        CALLS[call](path)
    assert str(tmp_path) in str(caught.value)
    assert "repo id" not in str(caught.value).lower()


@pytest.mark.parametrize("call", ["export", "processor", "reference"])
def test_a_name_that_may_be_either_is_looked_for_in_both_places(call, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(nb.Error, match=r"does not exist in the current folder.*the hub cannot be reached"):
        CALLS[call]("runs/best")
