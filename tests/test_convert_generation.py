import ast
import importlib.util
import math
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import nbtools as nb
from nbtools.cli import main
from nbtools.cli.flags import build_parser
from nbtools.session.exporting import Stepwise
from nbtools.surgery import generation_op
from tests.bundle.folders import contents
from tests.models import exported
from tests.surgery.in_graph.search_op.searches import favourites


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def saved(name):
        folder, model = tmp_path_factory.mktemp(name), nb.tiny(name)
        model.save_pretrained(folder)
        model.nbtools_processor.save_pretrained(folder)
        return str(folder)

    return saved


@pytest.fixture
def convert(checkpoint, tmp_path, monkeypatch, capsys):
    """Runs the command, and gives its exit code and all that it printed. The trace is the shared one."""
    monkeypatch.chdir(tmp_path)
    finish = Stepwise.finish

    def finish_with_the_shared_trace(export):
        # The shared export may not have been made yet.
        with monkeypatch.context() as patch:
            patch.setattr(Stepwise, "finish", finish)
            return exported(export.model.config.model_type)[1]

    monkeypatch.setattr(Stepwise, "finish", finish_with_the_shared_trace)

    def run(name, flags):
        kind = "t5" if "t5" in name else "gpt2"
        given = ["-m", checkpoint(name), "--model_type", kind, "--output", "out/a.onnx", "--max_length", "14"]
        code = main(["convert-generation", *given, *flags.split()])
        return code, "".join(capsys.readouterr())

    return run


def written(file="out/a.onnx"):
    graph = onnx.load(file).graph
    (node,) = (node for node in graph.node if node.domain == "com.microsoft")
    return graph, node.op_type, {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def names(values):
    return [value.name for value in values]


def test_it_takes_every_flag_of_the_original_with_its_default():
    source = Path(importlib.util.find_spec("onnxruntime").origin).parent / "transformers" / "convert_generation.py"
    calls = [node for node in ast.walk(ast.parse(source.read_text())) if isinstance(node, ast.Call)]
    flags = [call for call in calls if getattr(call.func, "attr", "") == "add_argument"]
    ours = build_parser()._subparsers._group_actions[0].choices["convert-generation"]._option_string_actions
    computed = {"--cache_dir": "./cache_models", "--precision": "fp32", "--filter_value": -math.inf}
    assert len(flags) == len(set(ours.values()) - {ours["--help"], ours["--overwrite"]})
    for call in flags:
        spellings, keywords = [each.value for each in call.args], {each.arg: each.value for each in call.keywords}
        action = ours[spellings[-1]]
        assert action.option_strings == spellings
        if spellings[-1] in computed or "default" in keywords:
            assert action.default == (computed.get(spellings[-1]) or ast.literal_eval(keywords["default"]))
        else:
            assert action.default is (False if "action" in keywords else None)
        assert getattr(action.type or str, "__name__", None) == getattr(keywords.get("type"), "id", "str")


def test_the_defaults_give_a_tested_beam_search(convert):
    code, said = convert("gpt2", "--torch_performance --total_runs 2 --save_test_data")
    graph, operator, attributes = written()
    assert (code, operator, names(graph.output)) == (0, "BeamSearch", ["sequences"])
    assert "init_decoder" in attributes
    assert "Matches PyTorch" in said
    assert said.count("test_times=2, average_latency_ms=") == said.count("latency_99_percentile") == 2
    tensors = [onnx.load_tensor(f"out/test_data_set_0/input_{index}.pb") for index in range(7)]
    assert names(tensors) == names(graph.input)
    feeds = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}
    assert ort.InferenceSession("out/a.onnx").run(None, feeds)[0].shape == (3, 1, 14)


def test_the_optional_ports_and_external_data(convert):
    flags = "--vocab_mask --prefix_vocab_mask --custom_attention_mask --output_sequences_scores --output_token_scores"
    code, said = convert("t5", f"{flags} -e -s --encoder_decoder_init --early_stopping --no_repeat_ngram_size 2")
    graph, _, attributes = written()
    assert code == 0, said
    assert names(graph.input)[7:] == ["vocab_mask", "prefix_vocab_mask", "attention_mask"]
    assert names(graph.output) == ["sequences", "sequences_scores", "scores"]
    assert (attributes["early_stopping"], attributes["no_repeat_ngram_size"]) == (1, 2)
    assert names(attributes["encoder"].input)[-1] == "decoder_input_ids"
    assert Path("out/a.onnx.data").stat().st_size > 200_000


def test_one_beam_is_greedy_or_with_top_p_sampled(convert):
    code, said = convert("llama", "--num_beams 1 --past_present_share_buffer --temperature 0.5")
    _, operator, attributes = written()
    assert (code, operator, "init_decoder" in attributes) == (0, "GreedySearch", False)
    assert names(attributes["decoder"].input)[-1] == "past_sequence_length"
    assert "--temperature does nothing" in said
    flags = "--top_p 0.5 --temperature 0.5 --seed --custom 1 --presence_mask --presence_penalty 1 --filter_value -99"
    code, said = convert("gpt2", f"--num_beams 1 -dsgd --overwrite {flags}")
    graph, operator, attributes = written()
    assert (code, operator, names(graph.input)[4:]) == (0, "Sampling", ["presence_mask", "seed"])
    assert [attributes[name] for name in ("top_p", "temperature", "custom", "filter_value")] == [0.5, 0.5, 1, -99]


def test_it_replaces_only_its_own_unedited_files(convert):
    quick = "-e --num_beams 1 --disable_parity --disable_perf_test --save_test_data"
    assert convert("gpt2", quick)[0] == convert("gpt2", quick)[0] == 0
    onnx.checker.check_model("out/a.onnx")
    first = contents(Path("out"))
    code, said = convert("llama", quick)
    assert (code, "another model" in said, "--overwrite" in said, contents(Path("out"))) == (1, True, True, first)
    for name in ("a.onnx", "a.onnx.data", "test_data_set_0/input_0.pb"):
        Path("out", name).write_bytes(first[name] + b" ")
        code, said = convert("gpt2", quick)
        assert (code, name in said, contents(Path("out"))) == (1, True, first | {name: first[name] + b" "})
        Path("out", name).write_bytes(first[name])
    Path("out/backup.onnx").write_bytes(first["a.onnx"])
    assert convert("llama", f"{quick} --overwrite")[0] == 0
    assert Path("out/a.onnx.data").read_bytes() == first["a.onnx.data"]
    assert nb.diff("out/a.onnx", "out/backup.onnx")


def test_a_known_difference_is_reported_and_is_no_failure(convert):
    flags = f"--eos_token_id {favourites('gpt2')[0]} --length_penalty 2 --max_length 40 --disable_perf_test"
    code, said = convert("gpt2", flags)
    assert code == 0
    assert "That is a known difference" in said


def test_a_cut_vocabulary_is_no_failure(convert):
    code, said = convert("gpt2", "--vocab_size 100 --disable_perf_test")
    assert code == 0
    assert "beyond vocab_size" in said


@pytest.mark.parametrize("flags", ["-p fp16 -b Softmax Add", "-p fp16 --use_gpu --use_sln_strict_mode"])
def test_fp16_says_what_needs_a_gpu(convert, flags):
    if "CUDAExecutionProvider" in ort.get_available_providers():
        pytest.skip("there is a GPU")
    code, said = convert("gpt2", flags)
    graph, _, attributes = written()
    assert code == 0, said
    assert "GPU" in said
    assert "Within budget" in said
    assert max(graph.initializer, key=lambda tensor: math.prod(tensor.dims)).dims == [264, 32]
    assert max(graph.initializer, key=lambda tensor: math.prod(tensor.dims)).data_type == onnx.TensorProto.FLOAT16
    is_half = attributes["decoder"].output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    assert is_half == ("--use_gpu" in flags) == ("cannot run on a CPU" in said)


def test_a_ready_made_decoder_is_used_and_checked(convert, monkeypatch):
    assert convert("gpt2", "--decoder_onnx d.onnx --disable_parity --disable_perf_test")[0] == 0
    monkeypatch.delattr(Stepwise, "finish")
    code, said = convert("gpt2", "--decoder_onnx d.onnx")
    assert (code, "Matches PyTorch" in said) == (0, True), said

    decoder = onnx.load("d.onnx")
    weight = next(tensor for tensor in decoder.graph.initializer if tensor.dims == [32, 96])
    weight.raw_data = np.flip(onnx.numpy_helper.to_array(weight)).tobytes()
    onnx.save(decoder, "wrong.onnx")
    good = contents(Path("out"))
    code, said = convert("gpt2", "--decoder_onnx wrong.onnx --overwrite -e")
    assert (code, "broken" in said, contents(Path("out"))) == (1, True, good)

    decoder.graph.input[2].type.tensor_type.elem_type = onnx.TensorProto.INT64
    onnx.save(decoder, "unfit.onnx")
    code, said = convert("gpt2", "--decoder_onnx unfit.onnx")
    assert (code, "'attention_mask' has to be INT32, and is INT64" in said) == (1, True)
    assert "'past_0' needs the shape [2, 'rows', 2," in convert("llama", "--decoder_onnx d.onnx --overwrite")[1]


def test_an_old_decoder_file_with_symbols_for_sizes_is_taken(convert):
    """It always predicts the id after the last one, and its cache stays empty."""
    pasts = ", ".join(f"float[2, n, h, p, d] past_{layer}" for layer in range(3))
    presents = pasts.replace("past", "present")
    text = f"""<ir_version: 7, opset_import: ["": 11]>
    g (int32[n, s] input_ids, int32[n, s] position_ids, int32[n, t] attention_mask, {pasts})
        => (float[n, s, v] logits, {presents}) <int64 width = {{259}}, int64 one = {{1}}, float[2] marks = {{0, 1}}> {{
        ids = Cast<to = 7>(input_ids)
        next = Add(ids, one)
        logits = OneHot(next, width, marks)
        {" ".join(f"present_{layer} = Identity(past_{layer})" for layer in range(3))}
    }}"""
    onnx.save(onnx.parser.parse_model(text), "old.onnx")
    for search in ("--num_beams 2", "--num_beams 1 --top_p 0.001"):
        code, said = convert("gpt2", f"--decoder_onnx old.onnx --disable_parity {search}")
        assert (code, "'The trabcdefgh'" in said) == (0, True), said


@pytest.mark.parametrize("is_older", [False, True])
def test_ready_made_t5_files_keep_their_form(convert, is_older):
    _, session = exported("t5")
    session.apply(generation_op(weights="separate", encoder_decoder_init=is_older))
    attributes = written(session.save("parts") / "model.onnx")[2]
    for name in ("encoder", "decoder"):
        model = onnx.helper.make_model_gen_version(attributes[name], opset_imports=[onnx.helper.make_opsetid("", 23)])
        onnx.save(model, f"{name}.onnx")
    code, said = convert("t5", "--decoder_onnx decoder.onnx --encoder_decoder_init_onnx encoder.onnx")
    assert (code, "Matches PyTorch" in said) == (0, True), said
    assert len(written()[2]["encoder"].input) == 2 + is_older


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("gpt2", "--past_present_share_buffer", "needs a GPU"),
        ("gpt2", "--num_beams 1 --use_decoder_masked_attention", "needs --past_present_share_buffer"),
        ("gpt2", "--output_token_scores", "needs --output_sequences_scores"),
        ("gpt2", "--num_beams 1 --output_sequences_scores", "Only BeamSearch"),
        ("gpt2", "--num_return_sequences 5", "num_return_sequences=5"),
        ("gpt2", "--total_runs 0", "--total_runs"),
        ("gpt2", "--output .", "is a folder"),
        ("gpt2", "--decoder_onnx out/a.onnx", "would overwrite"),
        ("gpt2", "--model_type t5", "Pass --model_type gpt2"),
        ("t5", "--decoder_onnx d.onnx", "go together"),
        ("t5", "--decoder_onnx d.onnx --encoder_decoder_init_onnx e.onnx", "does not exist"),
    ],
)
def test_flags_that_cannot_be_honoured_write_nothing(convert, name, flags, message):
    code, said = convert(name, flags)
    assert (code, message in said) == (1, True), said
    assert not Path("out").exists()
