"""Writes FOLDER/TARGET/* and FOLDER/TARGET.dict for each fuzz target, from the tests' own cases.

tests/fuzz/targets says what the parts of each input are.
"""

import itertools
import json
import random
import re
import struct
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BORROWED_FROM = "tests/media tests/text/chat tests/text/grammar tests/text/tokenizer tools"
sys.path += [str(ROOT / folder) for folder in BORROWED_FROM.split()]

import conversations  # noqa: E402
import random_schemas  # noqa: E402
import scripted  # noqa: E402
import test_grammar  # noqa: E402
import test_jinja_language  # noqa: E402
import test_media_audio  # noqa: E402
import test_media_images  # noqa: E402
import test_replies  # noqa: E402
import test_tokenizer_components  # noqa: E402
import tokenizer_support  # noqa: E402
from grammar_support import spellings  # noqa: E402
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, processors  # noqa: E402
from tokenizers.models import BPE  # noqa: E402

FIXTURES = ROOT / "tests/fixtures"
FOLDERS = sorted(path.parent for path in FIXTURES.glob("*/*/model.safetensors"))


def safetensors_header(folder):
    data = (folder / "model.safetensors").read_bytes()
    return data[8 : 8 + struct.unpack_from("<Q", data)[0]]


def safetensors():
    for folder in FOLDERS:
        yield safetensors_header(folder), str(folder.relative_to(FIXTURES))
    folder = FIXTURES / "models/mlx-qwen3-nvfp4"
    index = (folder / "model.safetensors.index.json").read_text()
    yield safetensors_header(folder), "models/mlx-qwen3-nvfp4", index
    header = b'{"model.norm.weight":{"dtype":"F16","shape":[2],"data_offsets":[0,4]}}'
    yield (struct.pack("<Q", len(header)) + header + bytes(4),)


def gguf_head(path):
    data = path.read_bytes()[:32768]
    return data[: max(data.rfind(b".weight"), data.rfind(b".bias")) + 128]


def gguf():
    for path in sorted(FIXTURES.rglob("*.gguf")):
        yield (gguf_head(path),)
        if re.search("-type|fp4", path.parent.name):  # these must run, for their decoders
            yield from ((gguf_head(path) + bytes(i) + b"!",) for i in range(3))
    # No fixture has Q2_0 or F8_E4M3. A matrix's type follows its name, its rank and two sizes.
    head, name = gguf_head(FIXTURES / "models/gguf-llama-small-types/model.gguf"), b"attn_k.weight"
    at = head.index(name) + len(name) + 20
    yield from ((head[:at] + struct.pack("<I", kind) + head[at + 4 :] + b"!",) for kind in (42, 43))
    tokens = ["<unk>", "<s>", "</s>", "<0x0A>", "a", "b", "ab", "▁", "▁a", "Ġ", "Ġa", "<think>"]
    for model, pre in ("llama", ""), ("gemma4", ""), ("gpt2", "qwen2"), ("gpt2", "llama-bpe"):
        values = {
            "model": model,
            "pre": pre,
            "tokens": tokens,
            "merges": ["a b", "▁ a", "Ġ a"],
            "scores": [-float(i) for i in range(len(tokens))],
            "token_type": [2, 3, 3, 6, *[1] * 7, 4],
            "bos_token_id": 1,
            "eos_token_id": 2,
            "add_bos_token": True,
            "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
        }
        with tempfile.NamedTemporaryFile() as file:
            yield (tokenizer_support.write_gguf_tokenizer(Path(file.name), values).read_bytes(),)


def config():
    sampling = {"eos_token_id": [1, 2], "temperature": 0.7, "top_k": 5, "top_p": 0.9}
    for folder in FOLDERS:
        yield (folder / "config.json").read_text(), str(folder.relative_to(FIXTURES)), sampling
    gptq = json.loads((FIXTURES / "models/gptq-llama-act-order/config.json").read_text())
    gptq["quantization_config"]["checkpoint_format"] = "gptq_v2"
    yield gptq, "models/gptq-llama-act-order"
    for forms in json.loads((ROOT / "tests/formats/configs.json").read_text()).values():
        yield forms["written"], "models/mlx-gemma3-4bit"


def tokenizer():
    rng = random.Random(1)
    pieces = ["<unk>", "<s>", "<0xC3>", "<0xA9>", *"ehtTl▁Ġ1'", "he", "the", "▁the", "ll"]
    merges = [("h", "e"), ("t", "he"), ("▁", "the"), ("l", "l")]
    patterns = tokenizer_support.QWEN_PATTERN, tokenizer_support.TEKKEN_PATTERN
    splitters = [
        *test_tokenizer_components.SPLITTERS.values(),
        *map(tokenizer_support.byte_level_steps, patterns),
    ]
    for i, splitter in enumerate(splitters):
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        made = Tokenizer(BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=bool(i % 2)))
        made.pre_tokenizer = splitter
        made.normalizer = [None, normalizers.NFC(), test_tokenizer_components.LEGACY_LLAMA][i % 3]
        fallback = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Strip(" ", 1)]
        made.decoder = decoders.Sequence(fallback) if i % 2 else decoders.ByteLevel()
        made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        made.add_special_tokens(["<s>", AddedToken("</s>", lstrip=True, rstrip=True)])
        made.add_tokens([AddedToken("wheel", single_word=True)])
        settings = {
            "bos_token": {"content": "<s>"},
            "add_bos_token": True,
            "chat_template": [{"name": "default", "template": "{{ messages[0].content }}"}],
        }
        text = "the </s> wheel" + rng.choice(tokenizer_support.SENTENCES).replace("\f", "")
        yield made.to_str(), text, settings, {"eos_token": "</s>"}


def jinja():
    for case in test_jinja_language.CASES:
        yield case.removeprefix("! "), test_jinja_language.DATA
    templates = [(ROOT / "tests/server/chat_template.jinja").read_text()]
    templates += [scripted.TEMPLATE.replace("CALL", call) for _, call in scripted.FAMILIES.values()]
    for i, chat in enumerate(conversations.HISTORIES):
        yield templates[i % len(templates)], chat


def schema():
    rng = random.Random(1)
    drawn = [random_schemas.random_schema(rng) for _ in range(60)]
    cases = [(one, [random_schemas.near(rng, one, one)]) for one in drawn]
    for i, (one, values) in enumerate(test_grammar.CASES + cases):
        letters = ["", "g", "", "lo"][i % 4]
        yield json.dumps(one), spellings(values[0], letters == "g", rng), letters


def reply():
    jobs = [
        {},
        {"stop": ["é", "call>", "on"], "max_calls": 1},
        {"tool_choice": scripted.REQUIRED, "thinking_budget": 4},
        {"response_schema": {"type": "object"}, "tool_choice": scripted.NONE},
    ]
    for family, cases in test_replies.CASES.items():
        for i, (text, _) in enumerate(cases):
            yield text, family, {"chat": test_replies.CHAT}
            yield text, family, {"chat": test_replies.CHAT | {"opens_thought": i % 2}} | jobs[i % 4]


def media():
    yield from ((data,) for data in test_media_images.FILES.values())
    yield (
        test_media_images.saved(test_media_images.PHOTO, "JPEG", exif=test_media_images.exif(6)),
    )
    kinds = [("WAV", "PCM_16"), ("WAVEX", "FLOAT"), ("RF64", "ULAW"), ("FLAC", None), ("MP3", None)]
    for kind, codec in [*kinds, ("OGG", "VORBIS"), ("OGG", "OPUS")]:
        data = test_media_audio.recording(kind, codec, rate=8000, seconds=0.05)
        yield from [(data,), (test_media_audio.id3(20) + data,), (data * 2,)]


BASE64 = "iVBORw0KGgo="
IMAGE_URL = f"data:image/png;base64,{BASE64}"
TOOL = conversations.WEATHER["function"]
SCHEMA = TOOL["parameters"]
HI = [conversations.say("user", "Hi é")]
REPLIES = ["Hello é<|im_end|>", '{"city": "Oslo"}<|im_end|>', test_replies.QWEN_CASES[0][0]]


def requests(*bodies):
    """Each (path's number, body), whole and streamed, with each kind of reply."""
    for (path, body), stream, written in itertools.product(bodies, [False, True], REPLIES):
        yield {"model": "any", "stream": stream} | body, str(path), written


def openai():
    history = conversations.HISTORIES
    options = {"n": 2, "stop": ["é"], "logit_bias": {"7": 1}, "seed": 1, "temperature": 0.5}
    parts = [
        {"type": "image_url", "image_url": {"url": IMAGE_URL, "detail": "low"}},
        {"type": "input_audio", "input_audio": {"data": BASE64, "format": "wav"}},
    ]
    yield {"file": "RIFF", "stream": "true", "temperature": "0.5", "language": "en"}, "2"
    yield {"messages": [conversations.say("user", parts)]}, "0"
    yield from requests(
        (0, history[5] | options | {"logprobs": True, "top_logprobs": 2}),
        (0, history[10] | {"reasoning_effort": "high", "stream_options": {"include_usage": True}}),
        (0, history[8] | {"tool_choice": {"type": "function", "function": {"name": "weather"}}}),
        (0, {"messages": HI, "chat_template_kwargs": {"enable_thinking": True}, "max_tokens": 9}),
        (
            0,
            {
                "messages": HI,
                "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
            },
        ),
        (1, {"prompt": ["Hi", "é"], "echo": True} | options),
        (1, {"prompt": [[1, 2], [3]], "logprobs": 2}),
    )


def responses():
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}]},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "9"},
        {"type": "custom_tool_call", "call_id": "b", "name": "put", "input": "x"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "9"},
    ]
    function = {"type": "function", **TOOL}
    tools = [
        function,
        {"type": "custom", "name": "put", "format": {"type": "text"}},
        {"type": "namespace", "name": "far", "tools": [function]},
    ]
    image = {"type": "input_image", "image_url": IMAGE_URL}
    yield ({"input": [conversations.say("user", [image])]},)
    yield from requests(
        (0, {"input": items, "tools": tools, "reasoning": {"effort": "high"}}),
        (0, {"input": "Hi", "tools": tools, "tool_choice": {"type": "custom", "name": "put"}}),
        (0, {"input": HI, "instructions": "Be brief.", "max_output_tokens": 9, "metadata": {}}),
        (0, {"input": "Hi", "text": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
    )


def anthropic():
    blocks = [
        {"type": "thinking", "thinking": "Hmm.", "signature": ""},
        {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "content": conversations.PARTS}
    chat = {
        "system": conversations.PARTS,
        "messages": [
            *HI,
            conversations.say("assistant", blocks),
            conversations.say("user", [result]),
        ],
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "max_tokens": 300,
    }
    answer = {"format": {"type": "json_schema", "schema": SCHEMA}}
    image = {"type": "image", "source": {"type": "base64", "data": BASE64}}
    yield ({"messages": [conversations.say("user", [image])], "max_tokens": 9},)
    yield from requests(
        (0, chat | {"thinking": {"type": "enabled", "budget_tokens": 4}}),
        (0, chat | {"tool_choice": {"type": "tool", "name": "weather"}}),
        (0, {"messages": [*HI, conversations.ANSWER], "max_tokens": 9, "stop_sequences": ["é"]}),
        (0, {"messages": HI, "max_tokens": 99, "output_config": answer}),
        (1, chat),
    )


def ollama():
    options = {"num_predict": 9, "stop": ["é"], "top_k": 3, "num_ctx": 2048}
    result = conversations.say("tool", "9", tool_name="weather")
    yield ({"messages": [conversations.say("user", "Hi", images=[BASE64])]},)
    yield from requests(
        (0, conversations.HISTORIES[10] | {"think": True}),
        (0, {"messages": [*HI, conversations.ONE_CALL, result], "options": options}),
        (0, {"messages": HI, "format": SCHEMA}),
        (1, {"prompt": "Hi", "system": "Be brief.", "format": "json", "think": "high"}),
        (1, {"prompt": "Hi", "raw": True, "options": options}),
        (2, {}),
    )


SERVER = "apps/server/request*.c apps/server/protocols/common.c apps/server/protocols"
# Each target's dictionary is the short strings in these sources.
TARGETS = {
    safetensors: "src/formats/catalog.c src/formats/catalog_safetensors.c src/formats/quant*.c",
    gguf: "src/formats/*gguf.c src/engine/tokenizer_gguf.c src/text/tokenizer/from_lists.c",
    config: "src/formats/quantization_config.c src/models/config/*.c src/models/families/**/*.c",
    tokenizer: "src/text/tokenizer/*json*.c src/engine/tokenizer_folder.c",
    jinja: "src/text/jinja/*.c src/text/chat/*.c",
    schema: "src/text/grammar/*.c",
    reply: "src/text/reply/*.c tests/fuzz/targets/text.c",
    media: "src/media/*.c",
    openai: f"{SERVER}/openai.c apps/server/protocols/transcri*.c",
    responses: f"{SERVER}/responses.c",
    anthropic: f"{SERVER}/anthropic.c",
    ollama: f"{SERVER}/ollama.c",
}


def dictionary(patterns):
    sources = []
    for pattern in patterns.split():
        sources += sorted(ROOT.glob(pattern)) or sys.exit(f"seeds.py: no source matches {pattern}")
    text = re.sub(r"#include.*|'\\?.'", "", "".join(path.read_text() for path in sources))
    words = {word for word in re.findall(r'"((?:[^"\\\n]|\\.)*)"', text) if 1 < len(word) < 48}
    words |= {piece for word in words if re.fullmatch(r"[\w|]+", word) for piece in word.split("|")}
    kept = sorted(word for word in words if word and not re.search(r'\\[^"]|%[\w.]| .* ', word))
    # libFuzzer reads only ASCII, and other bytes as escapes.
    escaped = (word.encode().decode("ascii", "backslashreplace") for word in kept)
    return "".join(f'"{word}"\n' for word in escaped)


def encode(part):
    if isinstance(part, bytes):
        return part
    return (part if isinstance(part, str) else json.dumps(part)).encode(errors="surrogateescape")


def main(folder):
    for seeds, sources in TARGETS.items():
        target = folder / seeds.__name__
        target.mkdir(parents=True, exist_ok=True)
        target.with_suffix(".dict").write_text(dictionary(sources))
        for index, parts in enumerate(seeds()):
            (target / f"seed-{index}").write_bytes(b"\f".join(map(encode, parts)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
