"""Published vocabularies, as tokenizer.json and as GGUF, against `tokenizers` and expected ids."""

import json
from dataclasses import dataclass
from functools import cache

import pytest
from tokenizer_support import (
    BOS,
    NORMAL,
    SPECIAL,
    USER_DEFINED,
    Driver,
    read_gguf_tokenizer,
    rebuild,
    sample_texts,
    write_gguf_tokenizer,
)
from tokenizers import Tokenizer

from synthetic.tiny import TinyModel, dense

FAMILIES = ["gemma-4", "qwen2", "llama-bpe"]
MARKUP = ["<bos>", "<turn|>", '<|"|>', "<|im_end|>", "<|eot_id|>", "<|im_", "<unused3>"]
MINIFIED = json.dumps(
    [{"id": i * 7919, "name": f"item{i}", "ok": i % 3 == 0} for i in range(4800)],
    separators=(",", ":"),
)
# Each takes minutes if some stage is quadratic.
LONG_LINES = [MINIFIED, " " * 200_000, "a" * 200_000, "a" + "\u0307\u0323" * 50_000]


@dataclass
class Family:
    values: dict
    reference: Tokenizer
    drivers: list  # of tokenizer.json, then GGUF


@pytest.fixture(scope="module")
def family(build_dir, test_data, tmp_path_factory):
    @cache
    def load(name):
        gguf = test_data / f"ggml-vocab-{name}.gguf"
        values = read_gguf_tokenizer(gguf)
        reference = rebuild(values)
        folder = tmp_path_factory.mktemp(name)
        reference.save(str(folder / "tokenizer.json"))
        return Family(values, reference, [Driver(build_dir, folder), Driver(build_dir, gguf)])

    return load


def expected_cases(test_data, name):
    stem = test_data / f"ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    cases = stem.with_suffix(".gguf.inp").read_bytes().decode()
    texts = cases.removesuffix(separator).split(separator)
    lines = stem.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) == len(texts) >= 45
    return texts, [[int(word) for word in line.split()] for line in lines]


@pytest.mark.parametrize("name", [*FAMILIES, "llama-spm"])
def test_gguf_gives_the_expected_ids(build_dir, test_data, name):
    texts, ids = expected_cases(test_data, name)
    assert Driver(build_dir, test_data / f"ggml-vocab-{name}.gguf").encode(texts, 0) == ids


@pytest.mark.parametrize("name", FAMILIES)
def test_both_formats_match_tokenizers(family, name):
    # Gemma takes prose as one word, which is merged in stretches.
    texts = [*sample_texts(MARKUP), *LONG_LINES, " ".join(sample_texts(count=1000))]
    for driver in family(name).drivers:
        driver.assert_matches(family(name).reference, texts)


@pytest.mark.parametrize("name", FAMILIES)
def test_token_bytes_spell_the_text(family, name):
    reference = family(name).reference
    ids = reference.encode("".join(sample_texts(MARKUP)), add_special_tokens=False).ids
    for driver in family(name).drivers:
        _, tokens = driver.ask([{"tokens": ids}])
        text = bytes.fromhex("".join(token[0] for token in tokens)).decode()
        assert text == reference.decode(ids, skip_special_tokens=False)


def test_smollm2_matches_tokenizers(build_dir, smollm2):
    reference = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    driver = Driver(build_dir, smollm2)
    driver.assert_matches(reference, sample_texts(MARKUP, 400))
    assert driver.ask() == [{"size": 49152, "bos": -1, "drops_space": 0, "ends": [2, 0]}]


def test_published_smollm2_gguf_matches_tokenizers(build_dir, smollm2, test_data):
    reference = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    driver = Driver(build_dir, test_data / "SmolLM2-135M-Instruct.Q4_1.gguf")
    driver.assert_matches(reference, sample_texts(MARKUP))
    assert driver.ask() == Driver(build_dir, smollm2).ask()


def test_gemma3_scores_agree_with_gemma4_merges(build_dir, test_data, family):
    """Ordinary text has the same tokens in both, but Gemma 3 cuts out its HTML tags first."""
    driver = Driver(build_dir, test_data / "gemma-3-270m-Q4_K_M.gguf")
    texts = [text for text in sample_texts() if "<" not in text]
    driver.assert_matches(family("gemma-4").reference, texts)
    facts, html, image, typed = driver.ask(
        [
            {"text": "<table>\n\n</s>", "flags": 0},
            {"text": "<start_of_image><end_of_turn>", "flags": SPECIAL | BOS},
            {"text": "<start_of_image><end_of_turn>", "flags": 0},
        ]
    )
    assert facts == {"size": 262144, "bos": 2, "drops_space": 0, "ends": [1, 106]}
    assert html == [168, 108, 212]
    assert image == [2, 255999, 106]
    assert not {255999, 106} & set(typed)


def check_gemma4(driver, reference):
    rivers = [2, *reference.encode("Rivers flow").ids]
    controls = [1, 2, 48, 49, 50, 51, 52, 100, 101, 105, 106]
    spelled = "".join(map(reference.id_to_token, controls))
    facts, tokens, special, typed, html, *answers = driver.ask(
        [
            {"tokens": [*controls, 212]},
            {"text": spelled, "flags": SPECIAL},
            {"text": spelled, "flags": 0},
            {"text": "a</s>  <table>", "flags": SPECIAL},
            *({"text": "\n" * count, "flags": 0} for count in (1, 2, 3)),
            *({"text": "<bos>" * n + "Rivers flow", "flags": SPECIAL | BOS} for n in range(3)),
        ]
    )
    assert (facts["bos"], sorted(facts["ends"])) == (2, [1, 50, 106])
    assert [token[1:] for token in tokens[:-1]] == [[1, 1]] * len(controls)
    assert tokens[-1] == [b"</s>".hex(), 0, 0]
    assert special == controls and not set(typed) & set(controls)
    assert html == reference.encode("a</s>  <table>").ids
    assert answers == [[107], [108], [109], rivers, rivers, rivers]


def test_gemma4_in_both_formats(family):
    for driver in family("gemma-4").drivers:
        check_gemma4(driver, family("gemma-4").reference)


@pytest.mark.parametrize("publisher", ["unsloth", "ollama"])
def test_gemma4_with_released_metadata(build_dir, family, tmp_path, publisher):
    values = dict(family("gemma-4").values)
    values["token_type"] = types = list(values["token_type"])
    if publisher == "unsloth":
        types[1], values["eos_token_id"] = NORMAL, 106
    else:
        types[212] = USER_DEFINED
        values |= {"model": "llama", "pre": "gemma4", "add_bos_token": False}
        values["eos_token_ids"] = [1, 106, 50]
        del values["add_space_prefix"]
    driver = Driver(build_dir, write_gguf_tokenizer(tmp_path / "model.gguf", values))
    check_gemma4(driver, family("gemma-4").reference)


@pytest.mark.parametrize(
    "name, bos, ends", [("qwen2", -1, [151643, 151645]), ("llama-bpe", 128000, [128001, 128009])]
)
def test_both_formats_start_and_end_alike(family, name, bos, ends):
    for driver in family(name).drivers:
        facts, empty, unknown = driver.ask(
            [{"text": "", "flags": BOS}, {"tokens": [-1, 151700, 2**31 - 1]}]
        )
        assert (facts["bos"], sorted(facts["ends"])) == (bos, ends)
        assert empty == [bos] * (bos >= 0)
        assert unknown == [["", 0, 0]] * 3


def test_sentencepiece_adds_a_space(build_dir, test_data):
    facts = Driver(build_dir, test_data / "ggml-vocab-llama-spm.gguf").ask()[0]
    assert facts == {"size": 32000, "bos": 1, "drops_space": 1, "ends": [2]}


def test_gemma4_is_written_as_the_converter_wrote_it(quern, family, tmp_path):
    expected, reference = family("gemma-4").values, family("gemma-4").reference
    model = TinyModel(dense("llama", 2, 1, 1, vocab_size=len(expected["tokens"])))
    reference.save(str(model.write(tmp_path / "source") / "tokenizer.json"))
    quern("quantize", tmp_path / "source", tmp_path / "out.gguf")
    written = read_gguf_tokenizer(tmp_path / "out.gguf")
    for key in "model", "tokens", "merges", "add_space_prefix":
        assert written[key] == expected[key], key
    types = zip(written["tokens"], written["token_type"], expected["token_type"], strict=True)
    assert [text for text, ours, theirs in types if ours != theirs] == []
