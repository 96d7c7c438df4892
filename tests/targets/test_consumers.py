"""The real programs on tiny models, with padded batches, against PyTorch's tokens."""

import json
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
from tokenizers.processors import TemplateProcessing

import nbtools as nb
from nbtools.models.common.tiny import build_byte_tokenizer
from nbtools.targets.target import EXAMPLE_TEXT
from nbtools.targets.transformers_js import CAUSAL_TYPES, HYBRID_TYPES, MULTIMODAL_TYPES, SEQ2SEQ_TYPES
from tests.targets import consumers
from tests.targets.consumers import GENAI, OPTIMUM, TRANSFORMERS_JS, ask, output_of
from tests.targets.saves import NEW_TOKENS, make_job, make_jobs, make_media_job, prepare, read_program, up_to_the_end

pytestmark = pytest.mark.hub

DECODERS = [
    *("llama", "llama, optimize", "llama, optimize, 8 bits", "llama, optimize, float16", "llama, last token"),
    *("llama, shared 32", "llama, masked", "gpt2, optimize", "gpt2, multi-head, shared", "opt, optimize"),
    "llama, optimize, mixed",
]
ENCODER_DECODERS = [
    *("t5", "t5, optimize", "t5, optimize, 8 bits", "t5, float16", "t5, indirect", "t5@merged, optimize"),
    *("mt5, optimize", "bart, optimize"),
]
HYBRIDS = ["lfm2, optimize", "qwen3_next, optimize", "qwen3_5_text", "falcon_h1, optimize", "nemotron_h, optimize"]
EXPERTS = ["qwen3_moe, optimize, 8 bits", "gpt_oss, optimize", "deepseek_v3, optimize"]
CONSUMERS = {
    "genai": ("on_genai.py", GENAI, [*DECODERS, "falcon, optimize", *HYBRIDS, "jamba", *EXPERTS]),
    "optimum": ("on_optimum.py", OPTIMUM, [*DECODERS, "mistral, optimize", "falcon, optimize", *ENCODER_DECODERS]),
    "transformers.js": (
        "on_transformers.mjs",
        TRANSFORMERS_JS,
        [*DECODERS, "mistral, optimize", *ENCODER_DECODERS, *HYBRIDS, *EXPERTS],
    ),
}
CASES = [(target, case) for target, (*_, cases) in CONSUMERS.items() for case in cases]
OPTIMUM_DOWNLOADS = re.compile(r"(model|encoder_model|decoder_model_merged)\.onnx(_data)?|(generation_)?config\.json")


@pytest.fixture(scope="module")
def run_all(tmp_path_factory):
    """Start each program once, for all of its cases."""

    @cache
    def run(target):
        script, packages, cases = CONSUMERS[target]
        jobs, expected = make_jobs(cases, tmp_path_factory.mktemp("saves"), target)
        sent = [{**job, "folder": download(job["folder"])} for job in jobs] if target == "optimum" else jobs
        found = ask(script, sent, packages, forbid=["nbtools"])
        return dict(zip(cases, zip(jobs, expected, found, strict=True), strict=True))

    def download(folder):
        others = [file.name for file in Path(folder).iterdir() if not OPTIMUM_DOWNLOADS.fullmatch(file.name)]
        return shutil.copytree(folder, f"{folder}-downloaded", ignore=shutil.ignore_patterns(*others))

    return run


@pytest.mark.parametrize(("target", "case"), CASES)
def test_the_program_and_nb_load_find_the_right_tokens(run_all, target, case):
    job, expected, found = run_all(target)[case]
    assert up_to_the_end(found) == up_to_the_end(expected)
    loaded = nb.load(job["folder"]).generate(**job["inputs"], max_new_tokens=NEW_TOKENS)
    assert loaded.sequences[:, -NEW_TOKENS:].tolist() == expected


@pytest.mark.parametrize(("target", "more"), [("genai", []), ("transformers.js", ["voxtral"])])
def test_the_program_and_nb_load_answer_about_images_and_audio(tmp_path, target, more):
    rows = []
    for number, case in enumerate(["idefics3, optimize", "gemma3, optimize", "qwen2_5_vl", *more]):
        model, session = prepare(case)
        rows.append(make_media_job(model, session, session.save(tmp_path / str(number), target=target), target))
    script, packages, _ = CONSUMERS[target]
    answers = ask(script, [job for job, *_ in rows], packages, forbid=["nbtools"])
    for (job, inputs, expected), found in zip(rows, answers, strict=True):
        assert up_to_the_end(found) == up_to_the_end(expected)
        loaded = nb.load(job["folder"]).generate(**inputs, max_new_tokens=NEW_TOKENS)
        assert loaded.sequences[:, -NEW_TOKENS:].tolist() == expected


@pytest.mark.parametrize(("case", "shares"), [("llama", False), ("llama, optimize", True), ("llama, masked", False)])
def test_genai_shares_a_buffer_where_the_attention_can(run_all, case, shares):
    config = Path(run_all("genai")[case][0]["folder"], "genai_config.json")
    assert json.loads(config.read_text())["search"]["past_present_share_buffer"] is shares


def test_transformers_js_picks_each_precision_by_its_dtype(tmp_path):
    pairs = {}
    for dtype, case in {"q8": "t5, optimize, 8 bits", "fp32": "t5, optimize", "q4": "t5, 4 bits"}.items():
        model, session = prepare(case)
        job, expected = make_job(model, session, session.save(tmp_path, target="transformers.js"))
        pairs[dtype] = {**job, "dtype": dtype}, expected
    assert pairs["q4"][1] != pairs["fp32"][1]
    jobs, expected = zip(*pairs.values(), strict=True)
    assert list(map(up_to_the_end, ask("on_transformers.mjs", jobs, TRANSFORMERS_JS))) == list(
        map(up_to_the_end, expected)
    )


@pytest.mark.parametrize(
    ("target", "case"),
    [
        ("genai", "llama, optimize"),
        *(("optimum", case) for case in ("llama, optimize", "t5", "bert, optimize")),
        *(("transformers.js", case) for case in ("llama, optimize", "t5", "whisper, optimize", "bert", "vit", "clip")),
        ("transformers.js", "sentence-transformers, optimize"),
        *((target, "idefics3") for target in ("genai", "transformers.js")),
    ],
)
def test_the_cards_program_runs_as_printed(tmp_path, target, case):
    _, session = prepare(case)
    assert run_card(session.save(tmp_path, target=target), target).strip()


def run_card(folder, target, then=""):
    program = read_program(folder) + then
    if target == "transformers.js":
        return output_of(consumers.start_node(program, folder))
    # Only for images does genai's program use a processor of transformers.
    is_bare = target == "genai" and "AutoProcessor" not in program
    forbid = ["nbtools", *(["torch", "transformers"] if is_bare else [])]
    return output_of(consumers.start_python(program, folder, CONSUMERS[target][1], forbid=forbid))


def test_each_programs_prompt_starts_with_the_tokenizers_start_token(tmp_path):
    tokenizer = build_byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.chat_template = None
    session = nb.export(nb.tiny("llama", num_hidden_layers=1), processor=tokenizer)
    spy = "run.model.generate = ({ input_ids }) => { console.log(input_ids.tolist()[0].join()); process.exit(); };"
    endings = {
        "genai": "print(); print(*tokens, sep=',')",
        "optimum": "print(); print(*inputs['input_ids'][0].tolist(), sep=',')",
        "transformers.js": f'{spy} await run("{EXAMPLE_TEXT}");',
    }
    for target, ending in endings.items():
        printed = run_card(session.save(tmp_path / target, target=target), target, ending).splitlines()[-1]
        assert json.loads(f"[{printed}]") == tokenizer.encode(EXAMPLE_TEXT)


def test_the_model_types_are_those_that_transformers_js_knows():
    source = consumers.install(TRANSFORMERS_JS) / "node_modules/@huggingface/transformers/src"
    with_a_cache = set(re.findall(r"case '([\w-]+)':", (source / "configs.js").read_text()))
    with_a_class = set(re.findall(r"\['([\w-]+)',", (source / "models/registry.js").read_text()))
    assert with_a_cache & with_a_class >= CAUSAL_TYPES | SEQ2SEQ_TYPES
    assert with_a_class >= {*HYBRID_TYPES, *MULTIMODAL_TYPES}
