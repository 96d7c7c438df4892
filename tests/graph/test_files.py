import io
import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

import nbtools as nb
from nbtools.graph.diff import compare
from nbtools.graph.io.reading import as_model, read_model
from nbtools.graph.snapshot import snapshot
from nbtools.graph.weights import stored_tensors
from tests.bundle.folders import LFS_POINTER
from tests.graph.specimens import Builder, disguised, parsed, transformer

pytestmark = pytest.mark.quick


def equals_the_original(model):
    return not compare({"model": ir.from_proto(transformer())}, {"model": model})


@pytest.fixture
def split(tmp_path):
    """A model whose every tensor, in subgraphs and functions too, is in `weights.bin`."""
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    options = {"location": "weights.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(transformer(), path, save_as_external_data=True, **options)
    return path


def test_the_weights_outlive_their_file(split):
    model = read_model(split)
    (split.parent / "weights.bin").write_bytes(b"")
    assert not any(isinstance(tensor, ir.ExternalTensor) for _, tensor in stored_tensors(model))
    assert equals_the_original(model)


def test_the_data_may_be_in_another_folder(split, tmp_path):
    moved = split.rename(tmp_path / "elsewhere.onnx")
    assert equals_the_original(read_model(moved, data_dir=split.parent))


@pytest.mark.parametrize("is_shared", [False, True], ids=["own blobs", "shared blobs"])
def test_the_hugging_face_cache_links_every_file_to_a_blob(split, tmp_path, is_shared):
    blobs, folder = tmp_path / "repo/blobs", tmp_path / "repo/snapshots/main/onnx"
    folder.mkdir(parents=True)
    blobs.mkdir()
    for index, file in enumerate(list(split.parent.iterdir())):
        file.rename(blobs / str(index))
        (folder / file.name).symlink_to(f"../../../blobs/{index}")
        if is_shared:
            (tmp_path / f"blobs/{index}").mkdir(parents=True)
            (blobs / str(index)).rename(tmp_path / f"blobs/{index}/hash")
            (blobs / str(index)).symlink_to(f"../../blobs/{index}/hash")
    assert equals_the_original(read_model(folder / "model.onnx"))
    assert equals_the_original(as_model(ir.load(folder / "model.onnx")))


@pytest.mark.parametrize("dtype", [ir.DataType.INT4, ir.DataType.BFLOAT16, ir.DataType.BOOL])
def test_types_that_numpy_lacks_or_onnx_packs(tmp_path, dtype):
    array, op = np.array([1, 0, 1, 1, 0]).astype(dtype.numpy()), Builder()
    onnx.save(op.model(op("Add", "x", array)), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    ((_, tensor),) = stored_tensors(read_model(tmp_path / "m.onnx"))
    assert tensor.dtype == dtype
    assert tensor.numpy().astype(int).tolist() == [1, 0, 1, 1, 0]


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", "weights")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"hello, world\n", "not an ONNX model"),
        (b"<!doctype html><title>404</title>", "not an ONNX model.*web page"),
        (zipped(), "not an ONNX model.*PyTorch checkpoint"),
        (numpy_helper.from_array(np.ones(100, np.float32)).SerializeToString(), "not an ONNX model"),
    ],
    ids=["empty", "pointer", "text", "page", "zip", "tensor"],
)
def test_a_file_that_is_something_else(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(nb.Error, match=message):
        read_model(tmp_path / "model.onnx")


def test_a_file_cut_at_any_byte_is_called_truncated(tmp_path):
    content = parsed("{ a = Relu(x) y = Neg(a) }").SerializeToString()
    for length in range(1, len(content)):
        (tmp_path / "model.onnx").write_bytes(content[:length])
        with pytest.raises(nb.Error, match="is truncated"):
            read_model(tmp_path / "model.onnx")


def test_a_path_that_is_no_file(split):
    with pytest.raises(nb.Error, match="does not exist"):
        read_model(split.with_name("other.onnx"))
    with pytest.raises(nb.Error, match=r"is a folder.*model\.onnx"):
        read_model(split.parent)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data.unlink(), "is missing"),
        (lambda data: data.write_bytes(data.read_bytes()[:-1]), "too short"),
        (lambda data: data.write_bytes(LFS_POINTER), "is a Git LFS pointer"),
    ],
)
def test_a_bad_data_file(split, spoil, message):
    spoil(split.parent / "weights.bin")
    with pytest.raises(nb.Error, match=rf"weights\.bin .*{message}"):
        read_model(split)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_data_outside_the_folder_is_refused(split, tmp_path, way):
    outside = (split.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (split.parent / "weights.bin").symlink_to(outside)
    proto = onnx.load(split, load_external_data=False)
    location = {"relative": "../weights.bin", "absolute": str(outside), "link": "weights.bin"}[way]
    proto.graph.initializer[0].external_data[0].value = location
    split.write_bytes(proto.SerializeToString())
    with pytest.raises(nb.Error, match=f"'{location}', which lies outside its folder"):
        read_model(split)


def test_a_link_named_blobs_opens_no_other_folder(split, tmp_path):
    folder = tmp_path / "repo/snapshots/main"
    folder.mkdir(parents=True)
    (tmp_path / "repo/blobs").symlink_to(split.parent)
    (folder / "weights.bin").symlink_to("../../blobs/weights.bin")
    with pytest.raises(nb.Error, match="outside its folder"):
        read_model(split.rename(folder / "model.onnx"))


def test_a_weight_with_too_few_bytes_is_named():
    proto = transformer()
    proto.graph.initializer[1].raw_data = b"1234"
    with pytest.raises(nb.Error, match=f"damaged weight, '{proto.graph.initializer[1].name}'"):
        as_model(proto)


@pytest.mark.parametrize("convert", [lambda proto: proto, ir.from_proto], ids=["proto", "ir"])
@pytest.mark.parametrize("order", [lambda proto: proto, disguised], ids=["sorted", "unsorted"])
def test_the_callers_object_is_never_changed(convert, order):
    proto = order(transformer())
    given, saved = convert(proto), proto.SerializeToString()
    model = snapshot(as_model(given))
    assert equals_the_original(model)
    for value in list(model.graph.initializers.values()):
        value.name += "_renamed"
    model.graph[0].op_type = "Changed"
    ir.to_proto(model)
    assert proto.SerializeToString() == saved
    assert given is proto or equals_the_original(given)


def test_a_proto_without_its_data_asks_for_the_path(split):
    with pytest.raises(nb.Error, match="Pass the path"):
        as_model(onnx.load(split, load_external_data=False))


def test_something_that_is_no_model():
    with pytest.raises(nb.Error, match="but got dict"):
        nb.view({})
