"""Several models in one server: names, one budget, taking turns, and keep_alive."""

import os
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from agents import ollama_client, user
from serve_process import Server, events, wait_for
from serve_soak import soak

COMPLETE = "/v1/completions"
GREEDY = {"prompt": "Hello", "temperature": 0, "ignore_eos": True, "max_tokens": 8}
# The server keeps 32 MiB, and each of these models needs a little over 64.
ROOM_FOR_ONE, ROOM_FOR_TWO = ("--memory", "130M"), ("--memory", "200M")


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    """Three models, which differ in the bits of one in every 16 bytes near their ends."""
    root = tmp_path_factory.mktemp("models")
    for mask, name in enumerate("abc"):
        weights = next(shutil.copytree(tiny_model, root / name).glob("*.safetensors"))
        data = bytearray(weights.read_bytes())
        data[-8192::16] = bytes(byte ^ mask << 4 for byte in data[-8192::16])
        weights.write_bytes(data)
    return [root / name for name in "abc"]


@pytest.fixture
def serve_all(quern, folders):
    def start(*options):
        common = ["--device", "cpu", "--threads", 1, "--context", 4096]
        return Server.of(quern.path, *folders, *common, *options)

    return start


def loaded(server):
    return sorted(model["name"] for model in server.call("/api/ps")[1]["models"])


def scores(server, model):
    return server.post(COMPLETE, model=model, logprobs=0, **GREEDY)["choices"][0]["logprobs"]


def test_models_take_turns_and_answer_as_they_do_alone(quern, folders, serve_all):
    alone = {}
    for folder in folders:
        with Server.of(quern.path, folder, "--device", "cpu", "--threads", 1) as server:
            alone[folder.name] = scores(server, "any")
    assert alone["a"] != alone["b"] != alone["c"] != alone["a"]
    with serve_all(*ROOM_FOR_TWO) as server, ThreadPoolExecutor(8) as pool:
        names = list("abcacbbca" * 4)
        assert list(pool.map(lambda name: scores(server, name), names)) == [alone[n] for n in names]
        assert len(loaded(server)) == 2 and server.metric("quern_model_loads_total") > 3
        assert server.metric("vllm:generation_tokens_total") == 8 * len(names)


def test_soak_of_models_that_take_turns(serve_all):
    seconds = float(os.environ.get("QUERN_SOAK_SECONDS", "4"))
    with serve_all(*ROOM_FOR_TWO) as server:
        report = soak(server, clients=64, seconds=seconds, requests=8)
    assert min(report["answers"], report["hang-ups"], report["bad requests"]) > 0
    assert report["loads"] > 3


def test_the_least_recently_used_model_makes_room(serve_all):
    with serve_all(*ROOM_FOR_TWO) as server:
        assert loaded(server) == []
        for name, after in [("a", "a"), ("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc")]:
            assert server.post(COMPLETE, model=name, **GREEDY)["model"] == name
            assert loaded(server) == list(after)
        states = {model["id"]: model["state"] for model in server.call("/v1/models")[1]["data"]}
        assert states == {"a": "unloaded", "b": "loaded", "c": "loaded"}


def test_a_request_waits_for_a_busy_model_and_may_give_up(serve_all):
    endless = GREEDY | {"model": "a", "n": 128, "max_tokens": 4000, "stream": True}
    with serve_all(*ROOM_FOR_ONE, "--parallel", 1) as server:

        def waiting(count):
            wait_for(lambda: server.metric("vllm:num_requests_waiting") == count, "the queue")

        busy = server.send(COMPLETE, endless)
        stream = busy.getresponse()
        next(events(stream))
        leaving = server.send(COMPLETE, GREEDY | {"model": "c"})
        waiting(1)
        staying = server.send(COMPLETE, GREEDY | {"model": "b"})
        waiting(2)
        leaving.sock.shutdown(socket.SHUT_WR)
        server.wait_for_line("completions c 499")
        assert loaded(server) == ["a"]
        stream.close()
        busy.close()
        assert staying.getresponse().status == 200 and loaded(server) == ["b"]
        assert server.metric("quern_model_loads_total") == 2


def test_requests_that_wait_for_memory_and_for_models_are_all_answered(serve_all):
    def ask(index):
        body = GREEDY | {"model": "abc"[index % 3], "user": "x" * (index % 4 * 300_000), "n": 2}
        return server.call(COMPLETE, body)[0]

    with serve_all(*ROOM_FOR_ONE) as server, ThreadPoolExecutor(48) as pool:
        assert list(pool.map(ask, range(48))) == [200] * 48


def test_keep_alive_says_how_long_a_model_stays(serve_all):
    with serve_all("--keep-alive", "1h30m") as server:
        client = ollama_client(server)

        def seconds_left():
            return (client.ps().models[0].expires_at - datetime.now(UTC)).total_seconds()

        assert client.generate("a").done_reason == "load" and 5340 < seconds_left() < 5402
        client.chat("a", user("Hi"), options={"num_predict": 1}, keep_alive=600)
        wait_for(lambda: 540 < seconds_left() < 602, "the new time")
        client.generate("a", keep_alive=-1)
        wait_for(lambda: seconds_left() > 1e9, "no end")
        assert client.generate("a", keep_alive=0).done_reason == "unload" and loaded(server) == []
        assert client.chat("b", keep_alive="0s").done_reason == "unload"
        assert server.metric("quern_model_loads_total") == 1
        server.post(COMPLETE, model="b", keep_alive="50ms", **GREEDY)
        server.wait_for_line("unloading b as it is idle")
        for wrong in "soon", "5 m", "", "1m5", [5]:
            status, answer = server.call("/api/generate", {"model": "a", "keep_alive": wrong})
            assert status == 400 and "keep_alive" in answer["error"]


def test_only_the_names_on_offer_lead_to_a_model(serve_all, folders, tiny_model):
    with serve_all("--alias", f"gpt-4={folders[1]}") as server:
        assert scores(server, "gpt-4") == scores(server, "B:latest") != scores(server, None)
        assert loaded(server) == ["a", "b"]
        for name in "d", str(tiny_model), str(folders[0]), "../a":
            for path in COMPLETE, "/v1/messages", "/api/chat", "/api/show":
                status, answer = server.call(path, GREEDY | {"model": name})
                assert status == 404 and "this server has a, b, c, gpt-4" in str(answer)
        status, answer = server.call("/v1/models/d")
        assert (status, answer["error"]["code"]) == (404, "model_not_found")
        assert server.call("/v1/models/c")[1]["max_model_len"] == 4096


def test_a_model_that_fails_to_load_leaves_the_others_working(quern, folders, tmp_path):
    copy = shutil.copytree(folders[0], tmp_path / "copy")
    with Server.of(quern.path, copy, folders[1], "--device", "cpu", "--threads", 1) as server:
        (copy / "tokenizer.json").rename(tmp_path / "away")
        status, answer = server.call(COMPLETE, GREEDY | {"model": "copy"})
        assert status >= 400 and "tokenizer" in str(answer) and str(tmp_path) not in str(answer)
        assert scores(server, "b")
        (tmp_path / "away").rename(copy / "tokenizer.json")
        assert scores(server, "copy")


@pytest.mark.parametrize(
    "options, words",
    [
        (["--memory", "40M"], r"a: the model needs \d+ MiB"),
        (["--alias", "x"], "--alias x=MODEL"),
        (["--keep-alive", "soon"], "takes a duration"),
        (["--chat-template", "x"], "is for one model"),
    ],
)
def test_a_mistake_is_reported_at_the_start(quern, folders, options, words):
    result = quern("serve", *folders, "--port", 0, "--device", "cpu", *options, check=False)
    assert result.returncode == 1 and re.search(words, result.stderr), result.stderr


# ---- One model, and defaults


def test_one_model_takes_any_name_and_logs_a_strange_one_once(serve):
    with serve("--alias", "mine", "--alias", "other") as server:
        assert [each["id"] for each in server.call("/v1/models")[1]["data"]] == ["mine", "other"]
        for name, shown in [("other", "other"), ("gpt-4", "mine"), ("gpt-4", "mine")]:
            assert server.post(COMPLETE, model=name, keep_alive=0, **GREEDY)["model"] == shown
        server.wait_for_line(r"(?s)( 200 .*){3}")
        (line,) = [line for line in server.log if "answered by" in line]
        assert '"gpt-4" are answered by mine' in line and len(loaded(server)) == 1


def test_the_command_line_sets_defaults_that_a_request_overrides(serve, tiny):
    def reply(server, **options):
        body = {"messages": user("Hi"), "ignore_eos": True, "logprobs": True, **options}
        answer = server.post("/v1/chat/completions", **body)
        return answer["usage"]["prompt_tokens"], answer["choices"][0]["logprobs"]

    flags = ["--temperature", 1.5, "--top-k", 9, "--seed", 7, "--max-tokens", 20, "--no-think"]
    same = {"temperature": 1.5, "top_k": 9, "seed": 7, "max_tokens": 20, "reasoning_effort": "none"}
    other = {"temperature": 0, "max_tokens": 3, "chat_template_kwargs": {"enable_thinking": True}}
    with serve(*flags) as server:
        assert reply(server) == reply(tiny, **same)
        assert reply(server, **other) == reply(tiny, **other)
        assert reply(server)[0] != reply(server, **other)[0]
        assert (
            server.post(COMPLETE, prompt="a", ignore_eos=True)["usage"]["completion_tokens"] == 20
        )
        ids = {server.post(COMPLETE, **GREEDY)["id"] for _ in range(2)}
        assert len(ids) == 2
