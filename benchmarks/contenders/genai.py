import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai
from huggingface_hub import snapshot_download

from benchmarks.common import THREADS
from benchmarks.contenders import WHISPER_PREFIX, Generate, Task


def convert(model: str, folder: Path, variant: str) -> None:
    checkpoint = snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    flags = ["--input", checkpoint, "--output", folder, "--precision", variant or "fp32", "--execution_provider", "cpu"]
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "--cache_dir", folder / "cache"]
    subprocess.run([*builder, *flags, "--extra_options", "hf_token=false"], check=True)


def load(model: str, folder: Path, variant: str) -> Generate:
    config = genai.Config(str(folder))
    threads = {"session_options": {"intra_op_num_threads": THREADS}}
    parts = ("encoder", "decoder") if "whisper" in model else ("decoder",)
    config.overlay(json.dumps({"model": dict.fromkeys(parts, threads)}))
    loaded = genai.Model(config)

    def generate(task: Task) -> list[int]:
        is_audio = task.source.ndim == 3
        prompt = np.array([WHISPER_PREFIX] if is_audio else task.source, np.int32)
        length, parameters = prompt.size + task.new, genai.GeneratorParams(loaded)
        parameters.set_search_options(min_length=length, max_length=length, num_beams=task.beams, do_sample=False)
        generator = genai.Generator(loaded, parameters)
        if is_audio:
            inputs = genai.NamedTensors()
            inputs["audio_features"], inputs["input_ids"] = task.source, prompt
            generator.set_inputs(inputs)
        else:
            generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        return generator.get_sequence(0)[prompt.size :].tolist()

    return generate
