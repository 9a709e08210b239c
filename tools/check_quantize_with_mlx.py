#!/usr/bin/env python3
"""Quantises tiny models with Quern, and checks that mlx-lm loads them and computes the same logits.

Usage: tools/check_quantize_with_mlx.py build/quern
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.utils import load_model

from synthetic.catalog import CONVERTED_MODELS, FLOAT_MODELS
from synthetic.families.gemma3 import SMALL_GEMMA3
from synthetic.families.qwen3 import SMALL_QWEN3
from synthetic.tiny import TOKENS, YARN, TinyModel

BOUND = 1e-4
NAMES = "gemma4-e2b-spare-kv gemma4-12b gemma4-26b-a4b gemma4-128-experts gemma4-31b-saved-again "
NAMES += "qwen2-yarn qwen3 qwen3-moe-mixed llama3 llama-biases llama-odd-widths "
NAMES += "phi4 mixtral mistral3 ministral3 smollm3 granite "
NAMES += "deepseek-v3 glm4-moe-lite muse-glimmer"
# RoPE as transformers 5 saves it, which mlx-lm does not read.
NEW_ROPE = {"rope_theta": None, "rope_parameters": YARN | {"rope_theta": 3e3}}
MODELS = {name: FLOAT_MODELS[name] for name in NAMES.split()} | {
    "gemma3": SMALL_GEMMA3,  # its width is a square: mlx-lm rounds the root to BF16
    # mlx-lm always truncates YaRN's ramp.
    "gpt-oss": TinyModel(FLOAT_MODELS["gpt-oss"].config | {"rope_scaling": YARN}),
    "qwen3-saved-again": replace(SMALL_QWEN3, respelled=NEW_ROPE),
}
HYBRIDS = "qwen3.5 qwen3.5-moe qwen3-next lfm2 lfm2-moe nemotron-h nemotron-h-moe"
MODELS |= {name: CONVERTED_MODELS[f"mlx-{name}-4bit"][0] for name in HYBRIDS.split()}


def worst_row_error(quern: str, name: str, bits: int, scratch: Path) -> float:
    source, out = MODELS[name].write(scratch / "source"), scratch / "out"
    ids, logits = scratch / "ids.json", scratch / "logits.npy"
    ids.write_text(json.dumps(TOKENS))
    for command in (
        ["quantize", source, out, "--bits", bits],
        ["logits", out, "--device", "reference", "--ids", ids, "--out", logits],
    ):
        subprocess.run([quern, *map(str, command)], check=True, capture_output=True)
    model, _ = load_model(out)
    model.set_dtype(mx.float32)
    expected = np.array(model(mx.array([TOKENS]))[0])
    errors = np.linalg.norm(np.load(logits) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return float(errors.max())


def main() -> int:
    errors = []
    for index, name in enumerate(MODELS):
        bits = (4, 8, 3, 6, 5, 2)[index % 6]
        with tempfile.TemporaryDirectory() as scratch:
            errors.append(worst_row_error(sys.argv[1], name, bits, Path(scratch)))
        print(f"{name} at {bits} bits: {errors[-1]:.1e}", flush=True)
    return int(not all(error < BOUND for error in errors))


if __name__ == "__main__":
    sys.exit(main())
