"""Real checkpoints in the real programs, from text to text, against PyTorch."""

import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import soundfile
import soxr
import torch

from nbtools import surgery as S
from tests.browser.lab import Tab
from tests.checkpoints import real, real_session
from tests.speech import spoken
from tests.targets import consumers
from tests.targets.consumers import GENAI, OPTIMUM, TRANSFORMERS_JS, output_of, start_node, start_python
from tests.targets.saves import read_program

pytestmark = pytest.mark.hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
PROMPT = "The capital of France is"
WEB = {"target": "transformers.js"}


@pytest.fixture(scope="module")
def smol():
    """The optimized session, its step to 8 bits, and what PyTorch makes of `CHAT` and of `PROMPT`."""
    model, session = real(SMOL)
    session.optimize()
    tokenizer, answers = session.processor, {}
    chat = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    for name, inputs in {"chat": chat, "prompt": tokenizer(PROMPT, return_tensors="pt")}.items():
        tokens = model.generate(**inputs, max_new_tokens=20, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers[name] = tokenizer.decode(tokens, skip_special_tokens=True)
    assert "Paris" in answers["chat"]
    return session, session.preview(S.quantize_weights(bits=8)), answers


def save_both(smol, folder_of, target):
    """Yield each precision's name and folder, right after it is saved."""
    session, to_8_bits, _ = smol
    yield "fp32", session.save(folder_of("fp32"), target=target)
    session.apply(to_8_bits)
    try:
        yield "q8", session.save(folder_of("q8"), target=target)
    finally:
        session.undo()


@pytest.mark.parametrize(
    ("target", "packages", "answer"),
    [("onnxruntime", consumers.OLDEST_RUNTIME, "prompt"), ("genai", GENAI, "chat"), ("optimum", OPTIMUM, "prompt")],
)
def test_smollm2_answers_through_its_card(smol, tmp_path, target, packages, answer):
    forbid = ["nbtools", *([] if target == "optimum" else ["torch", "transformers"])]
    for precision, folder in save_both(smol, lambda _: tmp_path, target):
        text = output_of(start_python(read_program(folder), folder, packages, forbid=forbid))
        assert (smol[2][answer] if precision == "fp32" else "Paris") in text
    if target == "genai":
        assert json.loads((tmp_path / "genai_config.json").read_text())["search"]["past_present_share_buffer"]


def run_pipeline(folder, task, *arguments, dtype="fp32", prepare="(given) => given"):
    program = f"""
        import {{ readFileSync }} from "node:fs";
        import {{ pipeline }} from "@huggingface/transformers";
        const [given, options] = JSON.parse(readFileSync(0, "utf8"));
        const run = await pipeline("{task}", process.cwd(), {{ dtype: "{dtype}" }});
        const result = await run(({prepare})(given), options);
        console.log(JSON.stringify(result.tolist?.() ?? result));
    """
    return json.loads(output_of(start_node(program, folder, stdin=json.dumps(arguments))).splitlines()[-1])


@pytest.fixture(scope="module")
def web_folder(smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub") / "me/smol/resolve/main"
    assert len(list(save_both(smol, lambda _: folder, "transformers.js"))) == 2
    return folder


@pytest.mark.parametrize("dtype", ["fp32", "q8"])
def test_smollm2_chats_in_node(smol, web_folder, dtype):
    (result,) = run_pipeline(web_folder, "text-generation", CHAT, {"max_new_tokens": 20}, dtype=dtype)
    assert result["generated_text"][-1]["content"] == smol[2]["chat"]


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.browser
def test_smollm2_chats_in_chromium_on_wasm(smol, web_folder, browser):
    root = web_folder.parents[3]
    (root / "modules").symlink_to(consumers.install(TRANSFORMERS_JS) / "node_modules")
    script = """async (chat) => {
        const { env, pipeline } = await import("/modules/@huggingface/transformers/dist/transformers.js");
        env.remoteHost = location.origin;
        env.useBrowserCache = false;
        const wasm = `${location.origin}/modules/onnxruntime-web/dist/ort-wasm-simd-threaded`;
        env.backends.onnx.wasm.wasmPaths = { mjs: `${wasm}.mjs`, wasm: `${wasm}.wasm` };
        const run = await pipeline("text-generation", "me/smol", { dtype: "q8", device: "wasm" });
        return (await run(chat, { max_new_tokens: 20 }))[0].generated_text.at(-1).content;
    }"""
    tab = Tab(browser)
    with serving(root) as host:
        tab.page.goto(f"http://{host}/")
        answer = tab.page.evaluate(script, CHAT)
    tab.close()
    assert answer == smol[2]["chat"]
    assert tab.hosts == {host}
    assert f"http://{host}/me/smol/resolve/main/onnx/model_quantized.onnx" in tab.requests


def test_t5_translates_in_node_and_in_optimum(tmp_path):
    model, session = real("google-t5/t5-small")
    session.optimize()
    texts = ["translate English to German: The house is wonderful.", "translate English to French: Thank you."]
    tokens = model.generate(**session.processor(texts, padding=True, return_tensors="pt"), max_new_tokens=20)
    expected = session.processor.batch_decode(tokens, skip_special_tokens=True)
    found = run_pipeline(session.save(tmp_path / "web", **WEB), "text2text-generation", texts, {"max_new_tokens": 20})
    assert [each["generated_text"] for each in found] == expected
    folder = session.save(tmp_path / "optimum", target="optimum")
    program = read_program(folder).replace(json.dumps(PROMPT), f"{texts}, padding=True")
    assert output_of(start_python(program, folder, OPTIMUM, forbid=["nbtools"])).strip() == expected[0]


def test_whisper_transcribes_in_node(tmp_path):
    session = real_session("openai/whisper-tiny")
    session.optimize()
    audio, rate = soundfile.read(spoken("Good morning. How are you today?", tmp_path / "a.wav"), dtype="float32")
    samples, folder = soxr.resample(audio, rate, 16000).tolist(), session.save(tmp_path / "web", **WEB)
    task, as_array = "automatic-speech-recognition", "(samples) => new Float32Array(samples)"
    found = run_pipeline(folder, task, samples, {"language": "en"}, prepare=as_array)["text"]
    assert "morning" in found.lower()
    assert found.strip() == session.generate(tmp_path / "a.wav", language="en").text[0].strip()


def test_minilm_embeds_in_node(tmp_path):
    model, session = real("sentence-transformers/all-MiniLM-L6-v2")
    session.optimize()
    texts, options = ["A cat sits on the mat.", "Hello"], {"pooling": "mean", "normalize": True}
    found = run_pipeline(session.save(tmp_path, **WEB), "feature-extraction", texts, options)
    np.testing.assert_allclose(found, model.encode(texts), atol=1e-5)


def test_a_classifier_labels_in_node(tmp_path):
    model, session = real("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    session.optimize()
    texts = ["A wonderful film, from the start to the end.", "Dull."]
    found = run_pipeline(session.save(tmp_path, **WEB), "text-classification", texts, {})
    with torch.no_grad():
        scores = model(**session.processor(texts, padding=True, return_tensors="pt")).logits.softmax(-1)
    assert [each["label"] for each in found] == ["POSITIVE", "NEGATIVE"]
    np.testing.assert_allclose([each["score"] for each in found], scores.max(-1).values, atol=1e-5)
