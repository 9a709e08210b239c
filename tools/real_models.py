"""The trained models and the text that accuracy is measured on, and its measures."""

import re
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from synthetic.tensors import Floats
from synthetic.tiny import FIXTURES

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_FILES = [
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
]
ENCODERS = ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
GEMMA3_GGUF = "gemma-3-270m-Q4_K_M.gguf"
GEMMA_BOS = 2
SMOLLM2_GGUF = "SmolLM2-135M-Instruct.Q4_1.gguf"
TEXT = FIXTURES / "prose_and_code.txt"
GREEDY = FIXTURES / "smollm2_greedy.json"

# Relative errors: of any row against transformers, then of the median row against `reference`.
EXACT_BOUND, FLOAT_BOUND, QUANTISED_BOUND = 1e-4, 0.02, 0.04
KL_BOUND = 0.005
LLAMA_CPP_FLOOR = -16  # llama-perplexity leaves less likely tokens out of its KL


def smollm2_folder() -> Path:
    """Its snapshot in the Hugging Face cache. Only missing files reach the network."""
    import huggingface_hub as hub

    for name in SMOLLM2_FILES:
        cached = hub.try_to_load_from_cache(SMOLLM2, name)
        path = cached if isinstance(cached, str) else hub.hf_hub_download(SMOLLM2, name)
    return Path(path).parent


def encoder_folder(name: str) -> Path:
    """Likewise for a model that embeds or reranks."""
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(name, "model.safetensors")
    if isinstance(cached, str):
        return Path(cached).parent
    hub.snapshot_download(name, allow_patterns=["*.json"])
    return Path(hub.hf_hub_download(name, "model.safetensors")).parent


def row_errors(logits: Floats, expected: Floats) -> Floats:
    """Each row's distance from the expected row, over that row's length."""
    if logits.shape != expected.shape or not np.isfinite(logits).all():
        raise ValueError(f"logits of shape {logits.shape} are not finite, or not {expected.shape}")
    return np.asarray(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))


def log_softmax(row: Floats) -> Floats:
    shifted = row - row.max()
    return np.asarray(shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64))))


def mean_kl(logits: Floats, expected: Floats, floor: float = -np.inf) -> float:
    """KL(expected || logits) in nats, over tokens whose expected log-probability passes `floor`."""
    total = 0.0
    for row, expected_row in zip(logits, expected, strict=True):
        ours, theirs = log_softmax(row), log_softmax(expected_row)
        total += (np.exp(theirs) * (theirs - ours)).sum(dtype=np.float64, where=theirs > floor)
    return total / len(logits)


def llama_cpp_kl(
    programs: Path,
    model: Path,
    tokens: list[int],
    expected: Floats,
    *options: str,
    statistic: str = "Mean",
) -> float:
    """llama-perplexity's KL from `expected`, the rows of the second half but the last."""
    with tempfile.NamedTemporaryFile() as base:
        base.write(b"_logits_" + struct.pack("<3i", len(tokens), expected.shape[1], 1))
        base.write(np.array(tokens, "<i4").tobytes())
        least = LLAMA_CPP_FLOOR - 1
        for row in expected:
            codes = np.rint((1 - np.maximum(log_softmax(row), least) / least) * 65535)
            base.write(struct.pack("<2f", -least / 65535, least) + codes.astype("<u2").tobytes())
        base.flush()
        command = [programs / "llama-perplexity", "-m", model, "-c", len(tokens), "-b", len(tokens)]
        command += ["--kl-divergence-base", base.name, "--kl-divergence", *options]
        for _ in range(30):  # on a busy machine it may exit before its log is written out
            done = subprocess.run(
                list(map(str, command)), capture_output=True, text=True, check=True
            )
            if found := re.search(rf"{statistic} +KLD: +(\S+)\s", done.stdout + done.stderr):
                return float(found[1])
    raise RuntimeError(f"llama-perplexity gave no KL divergence:\n{done.stderr[-2000:]}")
