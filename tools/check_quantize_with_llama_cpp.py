#!/usr/bin/env python3
"""Writes a tiny model of each family as GGUF, and checks that llama.cpp predicts as Quern does.

Usage: tools/check_quantize_with_llama_cpp.py build/quern PROGRAMS
PROGRAMS is a folder that holds llama-perplexity.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from real_models import llama_cpp_kl

from synthetic.catalog import CONVERTED_MODELS, FLOAT_MODELS
from synthetic.tiny import VOCABULARY, YARN, TinyModel

BOUND = 0.001
# llama-perplexity scores the second half, and wants at least 100 rows.
TOKENS: list[int] = np.random.RandomState(0).randint(VOCABULARY, size=256).tolist()


def converted(name: str) -> TinyModel:
    return CONVERTED_MODELS[f"gguf-{name}"][0]


def changed(model: TinyModel, **keys: object) -> TinyModel:
    config = model.config
    text = config.get("text_config")
    return replace(model, config=config | ({"text_config": text | keys} if text else keys))


NAMES = "llama3 llama-biases qwen2-yarn qwen3 qwen3-moe smollm3 granite gemma3 ministral3 mistral3 "
NAMES += "gemma4-e2b gemma4-e4b gemma4-12b gemma4-26b-a4b gemma4-31b qwen3.5 qwen3.5-moe phi4 "
NAMES += "phi4-mini lfm2 nemotron-h nemotron-h-moe nemotron-h-latent glm4-moe-lite"
MODELS = {name: FLOAT_MODELS[name] for name in NAMES.split()}
MODELS |= {name: converted(f"{name}-q8_0") for name in ("qwen3-next", "lfm2-moe", "muse-glimmer")}
# llama.cpp ignores Mixtral's window and the ramp of these families' YaRN, and needs embeddings of
# n-grams that are as wide as the model.
MODELS |= {
    "mixtral": changed(FLOAT_MODELS["mixtral"], sliding_window=None),
    "gpt-oss": changed(FLOAT_MODELS["gpt-oss"], rope_scaling=YARN),
    "gpt-oss-mxfp4": changed(FLOAT_MODELS["gpt-oss-mxfp4"], rope_scaling=YARN),
    "deepseek-v3": changed(
        converted("deepseek-v3-q8_0"), rope_scaling=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    ),
    "qwen4-exp": changed(converted("qwen4-exp-q8_0"), ple_embed_dim=64),
}


def divergence(quern: str, programs: Path, name: str, scratch: Path) -> float:
    model = changed(MODELS[name], max_position_embeddings=len(TOKENS))
    source, out = model.write(scratch / "source"), scratch / "out.gguf"
    ids, logits = scratch / "ids.json", scratch / "logits.npy"
    ids.write_text(json.dumps(TOKENS))
    options = ["--device", "reference", "--context", len(TOKENS), "--ids", ids, "--out", logits]
    for command in (["quantize", source, out, "--bits", 8], ["logits", out, *options]):
        subprocess.run([quern, *map(str, command)], check=True, capture_output=True)
    expected = np.load(logits)[len(TOKENS) // 2 : -1]
    # llama.cpp rounds its activations, and so in a few rows chooses other experts.
    return llama_cpp_kl(programs, out, TOKENS, expected, "--threads", "1", statistic="Median")


def main() -> int:
    found = []
    for name in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            found.append(divergence(sys.argv[1], Path(sys.argv[2]), name, Path(scratch)))
        print(f"{name}: a median KL divergence of {found[-1]:.1e}", flush=True)
    return int(not all(kl < BOUND for kl in found))


if __name__ == "__main__":
    sys.exit(main())
