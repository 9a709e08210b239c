"""Qwen4: Qwen3.5 with hyper-connections, indexed attention and a table of hashed n-grams."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from synthetic.decoder import Decoder, decoder_shape
from synthetic.families import qwen3_5
from synthetic.families.qwen3_5 import centred_norm, delta_net, experts, hybrid, rope
from synthetic.tensors import UNIT, Config, Floats, Tensor, Weights, linear, within
from synthetic.tiny import Q8_0, UNTIED, YARN, Conversions, MlxRecipe, TinyModel, multimodal

TABLE = "ple.ple_embedding.ngram_embedding"
GGUF_TABLE = "per_layer_token_embd.weight"
STREAM_MODULES = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}


def split_mix(seed: int, index: int) -> int:
    """The `index`-th output of the SplitMix64 generator."""
    value = (seed + index * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        value = (value ^ value >> shift) * factor % 2**64
    return value


def primes_from(least: int) -> Iterator[int]:
    return (n for n in itertools.count(least) if all(n % d for d in range(2, math.isqrt(n) + 1)))


class Qwen4(qwen3_5.Qwen35Moe):
    model_types = tuple(
        f"qwen4{kind}{part}" for kind in ("", "_exp", "_moe") for part in ("", "_text")
    )
    gguf_architecture = "qwen4exp"
    gguf_merges = True
    gguf_names = qwen3_5.Qwen35Moe.gguf_names | {
        **{f"hyper_connection_mixer.{x}": f"output_hc_{y}" for x, y in STREAM_MODULES.items()},
        **{
            f"{branch}_hyper_connection.{x}": f"hc_{stored}_{y}"
            for branch, stored in (("attn", "attn"), ("mlp", "ffn"))
            for x, y in (STREAM_MODULES | {"block_inject_weight": "inject"}).items()
        },
        **{f"self_attn.indexer.{x}_layernorm": f"indexer.{x}_norm" for x in "qk"},
        **{f"self_attn.indexer.{x}_proj": f"indexer.{x}_proj" for x in "qk"},
        **{f"ple.{x}_proj": f"ple_{x}" for x in ("key", "value")},
        **{f"ple.{x}": f"ple_{x}" for x in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    }
    mlx_converter = "mlx_vlm"

    # ---- Sizes

    def all_streams(self) -> int:
        return int(self.text["hc_count"]) * self.width

    def ngram_layers(self) -> list[int]:
        return [number - 1 for number in self.text.get("ple_layer_ids", [])]

    def ngram_heads(self) -> int:
        return int((self.text["ngram_size"] - 1) * self.text["heads_per_ngram"])

    def ngram_hash(self, layer: int) -> dict[str, list[int]]:
        nth, heads = self.ngram_layers().index(layer), self.ngram_heads()
        primes = primes_from(self.text["ngram_vocab_size_base"])
        sizes = list(itertools.islice(primes, nth * heads, (nth + 1) * heads))
        seed = self.text.get("seed", 1234) + 10007 * nth
        bound = (2**63 - 1) // self.text["vocab_size"] // 2
        return {
            "layer_multipliers": [
                2 * (split_mix(seed, i + 2) % bound) + 1 for i in range(self.text["ngram_size"])
            ],
            "ngram_heads_offsets": [0, *itertools.accumulate(sizes[:-1])],
            "ngram_heads_vocab_sizes": sizes,
        }

    def shard_rows(self, layer: int) -> list[int]:
        unit = self.text["make_ngram_vocab_size_divisible_by"]
        rows = math.ceil(sum(self.ngram_hash(layer)["ngram_heads_vocab_sizes"]) / unit) * unit
        each, longer = divmod(rows, self.text["split_ngram_parts"])
        return [each + (i < longer) for i in range(self.text["split_ngram_parts"])]

    # ---- Tensors

    def tensors(self) -> Iterator[Tensor]:
        yield from (tensor for tensor in super().tensors() if tensor.name != "norm.weight")
        yield from within("hyper_connection_mixer", self.hyper_connection(last=True))

    def integer_tensors(self) -> dict[str, list[int]]:
        return {
            f"layers.{layer}.ple.ple_embedding.{name}": values
            for layer in self.ngram_layers()
            for name, values in self.ngram_hash(layer).items()
        }

    def drafter_tensors(self) -> Iterator[Tensor]:
        if self.has_mtp():
            for name in ("fc_embedding", "fc_hidden"):
                yield from linear(f"mtp.{name}", self.width, self.width)
            yield centred_norm("mtp.pre_fc_norm_embedding", self.width)
            yield centred_norm("mtp.pre_fc_norm_hidden", self.all_streams())
            yield from within("mtp.hyper_connection_mixer", self.hyper_connection(last=True))
            yield from within("mtp.layers.0", self.layer(len(self.layers)))

    def hyper_connection(self, last: bool = False) -> Iterator[Tensor]:
        # The gates are near a half and the streams are averaged, so a gain of 2 restores the size.
        gain = Tensor("hc_norm.weight", (self.all_streams(),), (2 * UNIT[0], 2 * UNIT[1]))
        yield replace(gain, zero_centred=True)
        yield from linear("input_mix_weight_down", self.text["hc_lowrank"], self.all_streams())
        yield from linear("input_mix_weight_up", self.all_streams(), self.text["hc_lowrank"])
        if not last:
            yield from linear("block_inject_weight", self.text["hc_count"], self.all_streams())

    def layer(self, layer: int) -> Iterator[Tensor]:
        if layer in self.ngram_layers():
            yield from self.ngrams(layer)
        yield from (x for x in super().layer(layer) if not x.name.startswith(("input", "post")))
        for branch in ("attn", "mlp"):
            yield from within(f"{branch}_hyper_connection", self.hyper_connection())

    def ngrams(self, layer: int) -> Iterator[Tensor]:
        width, streams = self.text["ple_embed_dim"], self.all_streams()
        for index, rows in enumerate(self.shard_rows(layer)):
            yield Tensor(f"{TABLE}.shard_{index}.weight", (rows, width // self.ngram_heads()))
        yield from linear("ple.key_proj", streams, width)
        yield from linear("ple.value_proj", self.width, width)
        for name in ("key", "query", "conv"):
            yield centred_norm(f"ple.norm_{name}", streams)
        taps = self.text["ple_conv_kernel_size"]
        yield Tensor("ple.conv1d.weight", (streams, 1, taps), (0.1, 0.4), mixed_signs=True)

    def attention(self, layer: int) -> Iterator[Tensor]:
        yield from super().attention(layer)
        heads, size = self.text["indexer_n_heads"], self.text["indexer_head_dim"]
        yield from linear("indexer.index_qk_proj", (heads + 1) * size, self.width)
        yield centred_norm("indexer.q_layernorm", size)
        yield centred_norm("indexer.k_layernorm", size)

    def feed_forward(self, layer: int) -> Iterator[Tensor]:
        dense = "num_experts" not in self.text
        return Decoder.feed_forward(self, layer) if dense else super().feed_forward(layer)

    # ---- MLX. mlx-vlm leaves the norms as they are.

    def mlx_prefix(self) -> str:
        return "language_model.model."

    def mlx_name(self, tensor: Tensor) -> str:
        return super().mlx_name(tensor).replace(".shard_", ".shards.")

    def mlx_group(self, tensor: Tensor) -> int:
        return 32 if TABLE in tensor.name and tensor.shape[-1] % 64 else 64

    def in_mlx(self, tensor: Tensor) -> Iterator[Tensor]:
        return (replace(x, zero_centred=tensor.zero_centred) for x in super().in_mlx(tensor))

    def from_mlx(self, tensor: Tensor, decoded: Weights) -> Floats:
        return super().from_mlx(replace(tensor, zero_centred=False), decoded)

    # ---- GGUF

    def gguf_keys(self) -> Config:
        text, blocks = self.text, range(len(self.layers) + self.has_mtp())
        keys = super().gguf_keys() | {
            "hyper_connection.count": text["hc_count"],
            "hyper_connection.low_rank": text["hc_lowrank"],
            "attention.indexer.head_count": text["indexer_n_heads"],
            "attention.indexer.key_length": text["indexer_head_dim"],
            "attention.indexer.top_k": text["indexer_budget"],
            "attention.compress_ratios": [
                0 if self.is_recurrent(layer) else text["indexer_compress_ratio"]
                for layer in blocks
            ],
        }
        for layer in self.ngram_layers():
            constants = self.ngram_hash(layer)
            keys |= {
                "ple.layers": [layer],
                "ple.ngram_size": text["ngram_size"],
                "ple.heads_per_ngram": text["heads_per_ngram"],
                "ple.conv_kernel": text["ple_conv_kernel_size"],
                "ple.eos_token_id": text["eos_token_id"],
                "ple.layer_multipliers": constants["layer_multipliers"],
                "ple.head_offsets": constants["ngram_heads_offsets"],
                "ple.head_vocab_sizes": constants["ngram_heads_vocab_sizes"],
                "embedding_length_per_layer_input": text["ple_embed_dim"] // self.ngram_heads(),
            }
        return keys

    def gguf_name(self, tensor: Tensor) -> str:
        head = f"blk.{len(self.layers)}.nextn"
        if tensor.name.startswith("mtp.hyper_connection_mixer."):
            return f"{head}.hc_head_{STREAM_MODULES[tensor.name.split('.')[2]]}.weight"
        return super().gguf_name(tensor)

    def indexer_parts(self, tensor: Tensor) -> list[Tensor]:
        size = self.text["indexer_head_dim"]
        return [
            replace(tensor, name=tensor.name.replace("index_qk", part), shape=(rows, self.width))
            for part, rows in (("q", tensor.shape[0] - size), ("k", size))
        ]

    def merged_gates(self, tensor: Tensor) -> str | None:
        """The name of the two matrices that read the streams, if this is one of them."""
        match = re.fullmatch(r"(blk\.\d+\.hc_\w+)_(down|inject)\.weight", self.gguf_name(tensor))
        return f"{match[1]}_down_inject.weight" if match else None

    def in_gguf(self, tensor: Tensor) -> Iterator[Tensor]:
        if TABLE in tensor.name:
            rows = sum(self.shard_rows(self.ngram_layers()[0]))
            yield Tensor(GGUF_TABLE, (rows, tensor.shape[1]))
        elif "index_qk_proj" in tensor.name:
            yield from (x for part in self.indexer_parts(tensor) for x in self.in_gguf(part))
        elif name := self.merged_gates(tensor):
            yield Tensor(name, (self.text["hc_lowrank"] + self.text["hc_count"], tensor.shape[1]))
        elif tensor.name.startswith("mtp.fc_"):
            yield from super().in_gguf(Tensor("mtp.fc.weight", (self.width, 2 * self.width)))
        elif "ple.conv1d" in tensor.name:
            yield from super().in_gguf(replace(tensor, shape=tensor.shape[::2]))
        else:
            yield from super().in_gguf(tensor)

    def from_gguf(self, tensor: Tensor, decoded: Weights) -> Floats:
        if match := re.search(r"\.shard_(\d+)", tensor.name):
            first = sum(self.shard_rows(self.ngram_layers()[0])[: int(match[1])])
            return decoded[GGUF_TABLE][first : first + tensor.shape[0]]
        if tensor.name.startswith("mtp.fc_"):
            both = decoded[self.gguf_name(replace(tensor, name="mtp.fc.weight"))]
            return np.split(both, 2, axis=1)["hidden" in tensor.name]
        if "index_qk_proj" in tensor.name:
            return np.concatenate([decoded[self.gguf_name(x)] for x in self.indexer_parts(tensor)])
        if name := self.merged_gates(tensor):
            rank = self.text["hc_lowrank"]
            return decoded[name][rank:] if "inject" in tensor.name else decoded[name][:rank]
        return super().from_gguf(tensor, decoded)


def indexer(heads: int, size: int, budget: int, block: int = 4) -> Config:
    return {
        "indexer_n_heads": heads,
        "indexer_kv_heads": 1,
        "indexer_head_dim": size,
        "indexer_budget": budget,
        "indexer_compress_ratio": block,
    }


def ngrams(layers: list[int], width: int, heads: int, least_rows: int, shards: int) -> Config:
    return {
        "ple_layer_ids": layers,
        "ple_embed_dim": width,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": heads,
        "ngram_vocab_size_base": least_rows,
        "make_ngram_vocab_size_divisible_by": 128,
        "split_ngram_parts": shards,
    }


def tiny(model_type: str, architecture: str, **rest: object) -> Config:
    """With eight heads in the indexer, blocks hardly ever tie at a score of 0."""
    own = {"hc_count": 4, "hc_lowrank": 64, "mtp_num_hidden_layers": 0} | indexer(8, 32, 40)
    return hybrid(model_type, architecture, **own | UNTIED | rest)


# The tests' tokens have this end token alone and twice running, and n-grams stop at it.
NGRAMS = ngrams([1], 128, 2, 50, 4) | {"eos_token_id": 88, "output_gate_type": "sigmoid"}
SHALLOW_MOE = experts(4, 2, 64, 64) | qwen3_5.SHALLOW
EXPERIMENTAL = tiny("qwen4_exp_text", "Qwen4Exp", **SHALLOW_MOE, **NGRAMS, mtp_num_hidden_layers=1)
MOE = tiny("qwen4_moe_text", "Qwen4Moe", **SHALLOW_MOE, **NGRAMS)
LAYER_TYPES = ["linear_attention", "full_attention"]


def released(config: Config) -> TinyModel:
    wrapped = multimodal(config | {"layer_types": LAYER_TYPES}, "Qwen4Exp") | UNTIED
    return TinyModel(wrapped, prefix=qwen3_5.WRAPPED, spare_tensors=True)


FLOAT_MODELS = {
    "qwen4-exp": released(EXPERIMENTAL),
    # Two tables of longer n-grams, whose hashes follow from the config. Every expert is used.
    "qwen4-moe": TinyModel(
        MOE
        | experts(2, 2, 64, 64)
        | ngrams([1, 2], 96, 1, 40, 2)
        | {"ngram_size": 4, "ple_conv_kernel_size": 3, "seed": 7, "norm_topk_prob": False}
        | {"num_hidden_layers": 3, "full_attention_interval": 3, "hc_count": 3}
    ),
    # The published head sizes, blocks of 2, a gate with SiLU, and a last layer that is recurrent.
    "qwen4": TinyModel(
        tiny("qwen4_text", "Qwen4", head_dim=256, **indexer(7, 128, 48, 2))
        | {"layer_types": ["linear_attention", "indexed_attention", "linear_attention"]}
        | {"full_attention_interval": 2, "rope_parameters": rope(5e4, **YARN)}
    ),
}

CONVERTED_MODELS: Conversions = {
    "mlx-qwen4-moe-4bit": (TinyModel(MOE, spare_tensors=True), MlxRecipe()),
    "gguf-qwen4-exp-q8_0": (released(EXPERIMENTAL), Q8_0),
}

FLASH_NEXT = decoder_shape(
    "qwen4_exp_text",
    2560,
    48,
    24,
    2,
    640,
    **qwen3_5.QWEN3_5,
    **delta_net(16, 48),
    **experts(512, 10, 640, 640),
    **indexer(4, 128, 2048),
    **ngrams([2], 2560, 8, 20_000_000, 128),
    hc_count=4,
    hc_lowrank=320,
    output_gate_type="sigmoid",
    eos_token_id=248044,
)

SHAPES = {
    "qwen3.8-flash-next": FLASH_NEXT,
    # A tenth of the n-grams: 2.9 GB in place of 29 at Q4_0. A token reads as many rows.
    "qwen3.8-flash-next-small-table": FLASH_NEXT | {"ngram_vocab_size_base": 2_000_000},
}
