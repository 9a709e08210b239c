#!/usr/bin/env python3
"""Writes tests/fixtures/drafters/mtp-*.json: the logits of tiny Qwen models' MTP heads.

transformers has Qwen4's head but not Qwen3.5's, so that is here in NumPy, in float64. transformers
gives each the model's final states, and the gguf package its weights.

As the head is trained, entry i of its
sequence pairs the state at position i with the token at i + 1. Quern has one entry more before
those, which pairs zeros with the first token, as llama.cpp does.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from model_references import decoded_weights, model_of
from numpy.typing import NDArray
from transformers.modeling_layers import MtpModel

from synthetic.catalog import TINY_MODELS
from synthetic.family import describe, text_config
from synthetic.tensors import Config, Weights
from synthetic.tiny import FIXTURES, TOKENS, converted_path

Array = NDArray[Any]
PROMPT = TOKENS[:62]  # the draft then crosses into a new page
STEPS = 3


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


class Head:
    def __init__(self, text: Config, weights: Weights) -> None:
        self.text = text
        self.w = {
            name.removeprefix("mtp.").removeprefix("layers.0."): values.astype(np.float64)
            for name, values in weights.items()
            if name.startswith(("mtp.", "embed_tokens", "lm_head"))
        }

    def norm(self, name: str, x: Array) -> Array:
        scale = np.sqrt((x * x).mean(-1, keepdims=True) + self.text["rms_norm_eps"])
        return np.asarray(x / scale * (1 + self.w[f"{name}.weight"]))

    def linear(self, name: str, x: Array) -> Array:
        return np.asarray(x @ self.w[f"{name}.weight"].T)

    def rotate(self, x: Array) -> Array:
        rope = self.text["rope_parameters"]
        pairs = int(x.shape[-1] * rope["partial_rotary_factor"]) // 2
        angles = np.arange(len(x))[:, None, None] * rope["rope_theta"] ** -(
            np.arange(pairs) / pairs
        )
        low, high, rest = np.split(x, [pairs, 2 * pairs], -1)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], -1)

    def attention(self, h: Array) -> Array:
        """The last row's, with one head of keys."""
        size = self.text["head_dim"]
        q, gate = np.split(self.linear("self_attn.q_proj", h).reshape(len(h), -1, 2 * size), 2, -1)
        q = self.rotate(self.norm("self_attn.q_norm", q))[-1]
        k = self.rotate(self.norm("self_attn.k_norm", self.linear("self_attn.k_proj", h)[:, None]))
        heads = softmax(q @ k[:, 0].T / np.sqrt(size)) @ self.linear("self_attn.v_proj", h)
        return self.linear("self_attn.o_proj", (heads * sigmoid(gate[-1])).ravel())

    def mlp(self, name: str, h: Array) -> Array:
        gate, up = (self.linear(f"{name}.{part}_proj", h) for part in ("gate", "up"))
        return self.linear(f"{name}.down_proj", gate * sigmoid(gate) * up)

    def feed_forward(self, h: Array) -> Array:
        if "num_experts" not in self.text:
            return self.mlp("mlp", h)
        out = self.mlp("mlp.shared_expert", h) * sigmoid(self.linear("mlp.shared_expert_gate", h))
        scores = self.linear("mlp.gate", h)
        chosen = np.argsort(-scores)[: self.text["num_experts_per_tok"]]
        for expert, weight in zip(chosen, softmax(scores[chosen]), strict=True):
            gate, up = np.split(self.w["mlp.experts.gate_up_proj"][expert] @ h, 2)
            out += weight * self.w["mlp.experts.down_proj"][expert] @ (gate * sigmoid(gate) * up)
        return np.asarray(out)

    def step(self, tokens: list[int], states: Array) -> tuple[Array, Array]:
        """The next state and the logits."""
        embeddings = self.norm("pre_fc_norm_embedding", self.w["embed_tokens.weight"][tokens])
        x = self.linear("fc", np.hstack([embeddings, self.norm("pre_fc_norm_hidden", states)]))
        last = x[-1] + self.attention(self.norm("input_layernorm", x))
        last += self.feed_forward(self.norm("post_attention_layernorm", last))
        state = self.norm("norm", last)
        return state, self.linear(
            "lm_head" if "lm_head.weight" in self.w else "embed_tokens", state
        )


class StreamsHead:
    """Qwen4's head. Its state is the streams before they are mixed, as in llama.cpp."""

    def __init__(self, model: Any, weights: Weights) -> None:
        model.config.update({"num_mtp_layers": 1, "mtp_layer_types": ["indexed_attention"]})
        self.model, self.mtp = model, MtpModel(model, 1).eval()
        self.mtp.layers[0].load_state_dict(
            {self.rename(name): torch.tensor(values) for name, values in weights.items()}
        )

    @staticmethod
    def rename(name: str) -> str:
        modules = {"layers.0": "mtp_block", "fc_embedding": "e_proj", "fc_hidden": "h_proj"}
        modules |= {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
        for stored, own in modules.items():
            name = name.replace(f"mtp.{stored}.", f"{own}.")
        return name.removeprefix("mtp.")

    def step(self, tokens: list[int], states: Array) -> tuple[Array, Array]:
        with inputs_of(self.mtp.layers[0].hyper_connection_mixer) as streams:
            mixed = self.mtp.forward_layer(
                0,
                torch.tensor(states[None], dtype=torch.float32),
                torch.arange(len(tokens)).expand(4, 1, -1),
                None,
                input_ids=torch.tensor([tokens]),
            )
        return streams[0][-1], self.model.lm_head(mixed)[0, -1].numpy().astype(np.float64)


@contextlib.contextmanager
def inputs_of(module: Any) -> Iterator[list[Array]]:
    """Collects the rows that a module is called with."""
    seen: list[Array] = []
    with module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].numpy())):
        yield seen


def head_weights(name: str) -> Weights:
    import gguf

    family = describe(TINY_MODELS[name].config)
    decoded = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float32)
        for tensor in gguf.GGUFReader(converted_path(name)).tensors
    }
    return {tensor.name: family.from_gguf(tensor, decoded) for tensor in family.drafter_tensors()}


def draft(config: Config, weights: Weights, own_weights: Weights) -> dict[str, Any]:
    model = model_of(config, weights)
    mixer = getattr(model.model, "hyper_connection_mixer", None)
    head = (
        StreamsHead(model, own_weights)
        if mixer
        else Head(text_config(config), weights | own_weights)
    )
    with inputs_of(mixer or model.lm_head) as finals:
        tokens = [int(model(torch.tensor([PROMPT])).logits[0, -1].argmax())]
    states, rows = np.vstack([np.zeros(finals[0].shape[1]), finals[0]]), []
    for _ in range(STEPS):
        state, logits = head.step(PROMPT + tokens, states)
        states = np.vstack([states, state])
        tokens.append(int(logits.argmax()))
        rows.append(logits.round(6).tolist())
    return {"prompt": PROMPT, "tokens": tokens, "logits": rows}


def main() -> None:
    torch.set_grad_enabled(False)
    for kind, model in (("dense", "qwen3.5"), ("moe", "qwen3.5-moe"), ("qwen4", "qwen4-exp")):
        name = f"gguf-{model}-q8_0"
        config = TINY_MODELS[name].config
        expected = draft(config, decoded_weights(converted_path(name), config), head_weights(name))
        out = FIXTURES.parent / "drafters" / f"mtp-{kind}.json"
        out.write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
