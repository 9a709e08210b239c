"""`quern quantize MODEL OUT.gguf` writes what llama.cpp's converter would, or nothing at all."""

import json
import re
import shutil

import gguf
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from synthetic.catalog import CONVERTED_MODELS, FLOAT_MODELS
from synthetic.families.llama import SMALL_LLAMA
from synthetic.tiny import FIXTURES, TOKENS, TinyModel, dense

TEXT = "It's 1234 naïve  tokens,\n\n\tand then the other thing: 日本語"


def read_keys(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def read_tensors(*paths):
    tensors = (tensor for path in paths for tensor in gguf.GGUFReader(path).tensors)
    return {t.name: (t.tensor_type.name, gguf.dequantize(t.data, t.tensor_type)) for t in tensors}


def distance(values, exact):
    return np.linalg.norm(values - exact) / np.linalg.norm(exact.astype(float))


def refusal(quern, source, out, *options):
    before = set(out.parent.iterdir())
    result = quern("quantize", source, out, *options, check=False)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert set(out.parent.iterdir()) == before
    return result.stderr


def merged_as_by_the_converter(tensors, names):
    """It joins some matrices that llama.cpp also reads apart."""
    parts_of = {
        "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
        "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    }
    for name in names:
        module = name.split(".")[-2]
        if parts := [tensors.pop(name.replace(module, part)) for part in parts_of.get(module, ())]:
            tensors[name] = parts[0][0], np.concatenate([values for _, values in parts], -2)
    # In Qwen3-Next it also sorts q, k, v and z out of their groups, one for each of two key heads.
    if "blk.0.ssm_ba.weight" in names:
        kind, values = tensors.pop("blk.0.ssm_in.weight")
        parts = np.split(values.reshape(2, -1, 64), [32, 64, 160], 1)
        q, k, v, z = (part.reshape(-1, 64) for part in parts)
        tensors["blk.0.attn_qkv.weight"] = kind, np.concatenate([q, k, v])
        tensors["blk.0.attn_gate.weight"] = kind, z
    return tensors


# The converter writes these, but for such models llama.cpp does not use them.
UNUSED_KEYS = {
    "moe|next|exp": "feed_forward_length",
    "nemotron": r"rope\..*|expert_group.*",
    "phi(3-window|4-q8)": "rope.scaling.original_context_length",
    "qwen": "full_attention_interval",
}
# It also keeps these families' MTP layer, which Quern does not write.
SPARE_LAYER = "glm4|qwen4"
LISTS_BY_LAYER = "recurrent_layers", "compress_ratios"
# These have other types or sources, and a Mistral 3 without YaRN is written as a Llama.
OTHER_SOURCES = "every-type|small-types|nvfp4|-mistral3"


@pytest.mark.parametrize(
    "name", [n for n in CONVERTED_MODELS if "gguf-" in n and not re.search(OTHER_SOURCES, n)]
)
def test_tensors_and_keys_are_those_of_the_converter(quern, run_logits, tmp_path, name):
    model = CONVERTED_MODELS[name][0]
    source, out = model.write(tmp_path / "source"), tmp_path / "out.gguf"
    parts = sorted((FIXTURES / name).glob("*.gguf"))
    quern("quantize", source, out, "--bits", 8)
    keys, expected, theirs = read_keys(out), read_keys(parts[0]), read_tensors(*parts)
    prefix = expected["general.architecture"] + "."
    if re.search(SPARE_LAYER, name):
        layers = expected[prefix + "block_count"] - expected.pop(prefix + "nextn_predict_layers")
        expected[prefix + "block_count"] = layers
        theirs = {key: value for key, value in theirs.items() if f"blk.{layers}." not in key}
        for key in expected.keys() & {f"{prefix}attention.{end}" for end in LISTS_BY_LAYER}:
            expected[key] = expected[key][:layers]
    if "e2b" in name:  # and the keys and values of layers that read another's
        theirs = {
            key: value for key, value in theirs.items() if not re.search(r"[23].attn_[kv]", key)
        }

    ours = merged_as_by_the_converter(read_tensors(out), theirs.keys())
    assert ours.keys() == theirs.keys()
    for key, (kind, values) in theirs.items():
        assert ours[key][1].shape == values.shape, key
        bound = {"F32": 1e-6, "MXFP4": 1e-9, "Q4_0": 0.12, "Q6_K": 0.03}.get(kind, 0.015)
        if key == "per_layer_model_proj.weight":  # llama.cpp leaves it in floats
            bound = 0.015
        elif "ple_conv1d" not in key:  # F16 there
            assert (kind == "F32") == (ours[key][0] == "F32"), key
        assert distance(ours[key][1], values) < bound, key

    assert keys["general.architecture"] + "." == prefix
    unused = "|".join(pattern for models, pattern in UNUSED_KEYS.items() if re.search(models, name))
    for key, value in expected.items():
        if key.startswith(prefix) and not re.fullmatch(unused, key.removeprefix(prefix)):
            assert keys[key] == (pytest.approx(value) if isinstance(value, float) else value), key
    tokens = TOKENS[: model.original_context]
    exact, rounded = (run_logits(m, tokens, "--device", "reference") for m in (source, out))
    assert np.median([distance(*rows) for rows in zip(rounded, exact, strict=True)]) < 0.04


@pytest.mark.parametrize(
    ("bits", "kinds", "bound"),
    [
        (2, ("Q2_K", "IQ4_NL"), 0.30),
        (3, ("Q3_K", "IQ4_NL"), 0.16),
        (4, ("Q4_K", "IQ4_NL"), 0.08),
        (5, ("Q5_K", "Q5_0"), 0.04),
        (6, ("Q6_K", "Q8_0"), 0.02),
    ],
)
def test_types_decode_in_the_gguf_package(quern, tmp_path, bits, kinds, bound):
    model = TinyModel(dense("llama", 256, 4, 1, intermediate_size=96))
    quern("quantize", model.write(tmp_path / "source"), tmp_path / "out.gguf", "--bits", bits)
    tensors = read_tensors(tmp_path / "out.gguf")
    assert (tensors["blk.0.ffn_up.weight"][0], tensors["blk.0.ffn_down.weight"][0]) == kinds
    assert tensors["token_embd.weight"][0] == "Q6_K"
    exact = model.weights()["layers.0.mlp.up_proj.weight"]
    assert distance(tensors["blk.0.ffn_up.weight"][1], exact) < bound


@pytest.mark.parametrize(
    "name",
    [
        "llama-biases",
        "llama-odd-widths",
        "mistral",
        "mistral3",
        "gemma4-e2b-spare-kv",
        "gemma4-31b",
        "gpt-oss",
    ],
)
def test_variants_compute_as_their_source_does(quern, run_logits, tmp_path, name):
    source, out = FLOAT_MODELS[name].write(tmp_path / "source"), tmp_path / "out.gguf"
    quern("quantize", source, out, "--bits", 8)
    exact, rounded = (run_logits(m, TOKENS, "--device", "reference") for m in (source, out))
    assert distance(rounded, exact) < 0.04


def test_a_published_tokenizer_is_as_the_converter_wrote_it(quern, smollm2, test_data, tmp_path):
    source = TinyModel(dense("llama", 32, 1, 1, vocab_size=49152)).write(tmp_path / "source")
    for name in "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json":
        shutil.copy(smollm2 / name, source)
    quern("quantize", source, tmp_path / "out.gguf")
    # The package takes seconds to parse such lists, so they are compared as they are stored.
    ours = (tmp_path / "out.gguf").read_bytes()
    with (test_data / "SmolLM2-135M-Instruct.Q4_1.gguf").open("rb") as file:
        theirs = file.read(4 << 20)
    lengths = {"pre": 18, "tokens": 750_000, "token_type": 4 * 49152, "merges": 750_000}
    for key, length in (lengths | {"bos_token_id": 8, "eos_token_id": 8}).items():
        key = f"tokenizer.ggml.{key}".encode()
        a, b = (data[data.index(key) :][: len(key) + length] for data in (ours, theirs))
        assert a == b, key
    template = json.loads((smollm2 / "tokenizer_config.json").read_text())["chat_template"]
    assert template.encode() in ours
    ids = json.loads(quern("tokenize", tmp_path / "out.gguf", input=TEXT).stdout)
    assert ids == Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(TEXT).ids


def test_sentencepiece_gets_scores_that_merge_as_it_does(quern, tmp_path):
    source = TinyModel(dense("llama", 32, 1, 1, vocab_size=340)).write(tmp_path / "source")
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator([__doc__], trainers.BpeTrainer(vocab_size=70, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    texts = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocabulary = {text: id for id, text in enumerate(texts)}
    # As transformers converts SentencePiece: every way to cut a token in two is a merge.
    cuts = [(text[:i], text[i:]) for text in model["vocab"] for i in range(1, len(text))]
    merges = [cut for cut in cuts if set(cut) <= vocabulary.keys()]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(steps), decoders.Metaspace()
    tokenizer.add_special_tokens(texts[:2])
    tokenizer.save(str(source / "tokenizer.json"))
    quern("quantize", source, tmp_path / "out.gguf")
    keys = read_keys(tmp_path / "out.gguf")
    assert keys["tokenizer.ggml.model"] == "llama"
    assert keys["tokenizer.ggml.tokens"] == texts + [f"[PAD{i}]" for i in range(len(texts), 340)]
    assert keys["tokenizer.ggml.token_type"][:3] == [2, 3, 6]
    ids = json.loads(quern("tokenize", tmp_path / "out.gguf", input=TEXT + __doc__).stdout)
    assert ids == tokenizer.encode(TEXT + __doc__).ids


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("lfm2-moe", "its experts' weights, which are not normalised"),
        ("qwen3-yarn", "the ramp of its YaRN"),
        ("qwen3.5-yarn", "whose keys and values differ in size"),
        ("qwen4", "its lack of experts"),
        ("qwen4-moe", "its several tables of n-grams"),
        ("muse-glimmer", "its post_norm_eps"),
        ("deepseek-v3-full-rank", "its biases"),
        ("qwen3-moe-mixed", "cannot be written as GGUF, because of its"),
        ("smollm3-listed", "cannot be written as GGUF, because of its"),
    ],
)
def test_what_gguf_cannot_hold_is_refused_by_name(quern, tmp_path, name, reason):
    source = FLOAT_MODELS[name].write(tmp_path / "source")
    assert reason in refusal(quern, source, tmp_path / "out.gguf")


def test_refusals_leave_things_as_they_were(quern, tmp_path):
    source, out = SMALL_LLAMA.write(tmp_path / "source"), tmp_path / "out.gguf"
    assert "no group size" in refusal(quern, source, out, "--group-size", 32)
    out.write_text("mine")
    assert "exists already" in refusal(quern, source, out)
    assert out.read_text() == "mine"
    tokenizer = Tokenizer(models.BPE({"a": 0, "aa": 1}, [("a", "a")]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(source / "tokenizer.json"))
    assert "the way that it splits words" in refusal(quern, source, tmp_path / "other.gguf")


def test_a_tensor_whose_heads_cannot_be_reordered_is_refused(quern, tmp_path):
    model, name = CONVERTED_MODELS["gguf-qwen3.5-q8_0"][0], "layers.0.linear_attn.conv1d.weight"
    weights = model.weights()
    source = model.write(tmp_path / "source", weights | {name: weights[name].reshape(-1)})
    assert f"{name} must be 320" in refusal(quern, source, tmp_path / "out.gguf")


def test_a_drafter_is_refused(quern, tmp_path):
    source = FIXTURES.parent / "drafters" / "dense"
    assert "generate text on their own" in refusal(quern, source, tmp_path / "out.gguf")
