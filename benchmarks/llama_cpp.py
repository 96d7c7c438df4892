"""llama.cpp's sizes and KL for SmolLM2. It needs llama.cpp's programs, and its Python package `gguf`."""

from __future__ import annotations

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common import THREADS

PROGRAMS = ("llama-quantize", "llama-perplexity")
FORMATS = ("Q8_0", "Q4_K_M", "Q4_0")


def measure(model: Any, tokenizer: Any, text: str, window: int, windows: int) -> Iterator[tuple[str, int, float]]:
    """Yield each format with the size of its file, and its mean KL from llama.cpp's own float32."""
    with TemporaryDirectory() as name:
        full, small, logits, source = (Path(name, each) for each in ("f32.gguf", "small.gguf", "logits", "text.txt"))
        _write_gguf(model, tokenizer, full)
        source.write_text(text, encoding="utf-8")
        perplexity = ["llama-perplexity", "-f", source, "-c", window, "--chunks", windows, "-t", THREADS]
        _run(*perplexity, "-m", full, "--kl-divergence-base", logits)
        for each in FORMATS:
            _run("llama-quantize", full, small, each, THREADS)
            report = _run(*perplexity, "-m", small, "--kl-divergence-base", logits, "--kl-divergence")
            yield each, small.stat().st_size, float(re.findall(r"Mean\s+KLD:\s+([\d.]+)", report)[0])


def _run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True)
    return result.stdout.decode(errors="replace")


def _write_gguf(model: Any, tokenizer: Any, file: Path) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        array = parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates the two halves of a head against each other, and llama.cpp neighbouring pairs.
            array = array.reshape(-1, 2, config.head_dim // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
