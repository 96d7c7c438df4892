"""A folder from a stranger runs no code, and reads no file outside itself."""

from contextlib import suppress

import onnx
import pytest
import transformers

import nbtools as nb
from tests.bundle.folders import copy_of, edit_json, kept
from tests.graph.specimens import parsed
from tests.models import exported


@pytest.fixture
def marker(tmp_path):
    """The file that any of the planted code would write."""
    yield tmp_path / "ran"
    assert not (tmp_path / "ran").exists()


def with_code(name, marker):
    folder = copy_of(name, marker.parent)
    (folder / "custom_generate").mkdir()
    for file in ("own.py", "custom_generate/generate.py"):
        (folder / file).write_text(f"open({str(marker)!r}, 'w')\nclass Own: pass")
    edit_json(folder / "nbtools.json", assets=[*kept(name).bundle.assets, "own.py"])
    return folder


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_an_auto_map_is_not_followed(file, marker):
    folder = with_code("decoder", marker)
    own = {"AutoConfig": "own.Own", "AutoProcessor": "own.Own", "AutoTokenizer": ["own.Own", "own.Own"]}
    edit_json(folder / file, auto_map=own, tokenizer_class="Own", trust_remote_code=True)
    with pytest.raises(nb.Error, match="custom code"):
        nb.load(folder).generate("Hi", max_new_tokens=1)


def test_saved_settings_cannot_bring_their_own_generate(marker):
    folder = with_code("loop", marker)
    own = {"custom_generate": str(folder), "trust_remote_code": True}
    edit_json(folder / "generation_config.json", **own)
    edit_json(folder / "recipe.json", steps=[{"surgery": "generation_loop", "parameters": own}])
    with suppress(nb.Error):
        nb.load(folder).generate("Hi", max_new_tokens=1)
    edit_json(folder / "nbtools.json", search={"step": {"surgery": "generation_loop"}, "settings": own})
    for call in (lambda: nb.load(folder).generate("Hi"), lambda: kept("decoder").replay(folder)):
        with pytest.raises(nb.Error, match=r"custom_generate|trust_remote_code"):
            call()


def test_a_chat_template_is_sandboxed(marker):
    folder = copy_of("decoder", marker.parent)
    (folder / "chat_template.jinja").write_text(f"{{{{ lipsum.__globals__.os.mkdir({str(marker)!r}) }}}}")
    with pytest.raises(nb.Error, match="unsafe"):
        nb.load(folder).generate([{"role": "user", "content": "Hi"}], max_new_tokens=1)


def test_a_config_cannot_ask_for_a_kernel_from_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.modeling_utils, "lazy_import_flash_attention", lambda *_, **__: pytest.fail("ran"))
    edit_json(copy_of("encoder_decoder", tmp_path) / "config.json", attn_implementation="someone/kernel")
    texts = [nb.load(tmp_path / "encoder_decoder"), kept("encoder_decoder")]
    assert len({each.generate("Hi", max_new_tokens=2).text[0] for each in texts}) == 1


def test_a_processor_cannot_ask_for_a_model_from_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.DacModel, "from_pretrained", lambda *_, **__: pytest.fail("fetched"))
    other = {"audio_tokenizer_class": "DacModel", "audio_tokenizer_name_or_path": "someone/model"}
    edit_json(exported("clip")[1].save(tmp_path) / "processor_config.json", audio_tokenizer=other)
    with pytest.raises(nb.Error, match="another model"):
        _ = nb.load(tmp_path).processor


def test_the_manifest_names_no_class_but_a_processor_of_transformers(marker):
    folder = with_code("forward", marker)
    spec = {"inputs": {}, "axes": {}, "outputs": []}
    for name in ("pipeline", "AutoModel", "own.OwnProcessor"):
        edit_json(folder / "nbtools.json", forward={**spec, "processor": name})
        with pytest.raises(nb.Error, match="processor"):
            _ = nb.load(folder).processor


def test_a_recipe_names_only_registered_surgeries(marker):
    steps = [{"surgery": "os.mkdir", "parameters": {"path": str(marker)}}]
    edit_json(copy_of("decoder", marker.parent) / "recipe.json", steps=steps)
    session = nb.load(marker.parent / "decoder")
    with pytest.raises(nb.Error, match="Unknown surgery"):
        session.replay(session.recipe)


def test_the_name_of_an_axis_is_not_executed(marker):
    code, proto = f"__import__('os').mkdir({str(marker)!r})", parsed("{ a = Concat<axis=0>(x, x) y = Flatten(a) }")
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = code
    onnx.save(proto, marker.with_name("m.onnx"))
    session = nb.load(marker.with_name("m.onnx"))
    assert session.apply(nb.surgery.infer_shapes()).matched
    with suppress(nb.Error):
        session.apply(nb.surgery.fix_shapes(sizes={code: 2}))


def test_a_custom_operator_brings_no_library(tmp_path):
    proto = parsed("{ y = Neg(x) }")
    proto.graph.node[0].domain, proto.graph.node[0].op_type = "ai.onnx.contrib", "PyOp"
    proto.opset_import.add(domain="ai.onnx.contrib", version=1)
    onnx.save(proto, tmp_path / "m.onnx")
    with pytest.raises(nb.Error, match=r"PyOp.* not a registered"):
        nb.load(tmp_path / "m.onnx").run(x=[1.0, 2.0])


@pytest.mark.parametrize(
    "name", ["../x", "a/../../x", "/x", "C:x", "..\\x", ".", "", "./config.json", "nbtools.json", ".git/config", "a\0"]
)
def test_the_manifest_names_no_file_elsewhere(name, tmp_path):
    edit_json(copy_of("decoder", tmp_path) / "nbtools.json", assets=[name])
    for call in (nb.load, kept("decoder").save):
        with pytest.raises(nb.Error, match="outside its folder"):
            call(tmp_path / "decoder")


def test_the_reference_is_a_hub_id_and_never_a_path(tmp_path):
    edit_json(copy_of("decoder", tmp_path) / "nbtools.json", origin={"hub_id": str(tmp_path)})
    with pytest.raises(nb.Error, match="hub id"):
        nb.load(tmp_path / "decoder")


@pytest.mark.parametrize("pattern", ["*.jinja", "*.data"])
def test_a_link_out_of_the_folder_is_refused(pattern, tmp_path):
    (file,) = copy_of("decoder", tmp_path).glob(pattern)
    file.symlink_to(file.rename(tmp_path / "private"))
    with pytest.raises(nb.Error, match="outside its folder"):
        nb.load(file.parent)


def test_a_snapshot_in_the_hub_cache_is_an_ordinary_folder(tmp_path):
    snapshots, blobs = tmp_path / "models--a--b/snapshots", tmp_path / "models--a--b/blobs"
    folder = copy_of("decoder", snapshots)
    blobs.mkdir()
    for index, file in enumerate(list(folder.iterdir())):
        file.rename(blobs / str(index))
        file.symlink_to(f"../../blobs/{index}")
    stored = {file: file.read_bytes() for file in blobs.iterdir()}
    assert not nb.diff(nb.load(folder), kept("decoder"))
    kept("forward").save(folder, overwrite=True)
    assert {file: file.read_bytes() for file in blobs.iterdir()} == stored
