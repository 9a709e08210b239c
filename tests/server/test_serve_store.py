"""`quern serve` with no model: other programs' stores, and Ollama's routes that change Quern's."""

import json
import shutil
import threading

import ollama
import pytest
from agents import ollama_client, user
from serve_process import Server

ENGINE = ("--device", "cpu", "--threads", 1)
SHORT = {"num_predict": 6, "temperature": 0, "ignore_eos": True}


@pytest.fixture
def server(quern, machine):
    with Server.of_store(quern.path, *ENGINE) as server:
        yield server


def names(server):
    return [model.model for model in ollama_client(server).list().models]


def answer(server, model, messages, **options):
    reply = ollama_client(server).chat(model, messages, options=options, logprobs=True)
    return reply.prompt_eval_count, reply.logprobs


def test_a_model_is_pulled_used_stopped_and_deleted(quern, server):
    client = ollama_client(server)
    status, refusal = server.call("/api/chat", {"model": "org/tiny"})
    assert names(server) == [] and status == 404 and "not found" in refusal["error"]
    *_, last, end = client.pull("org/tiny", stream=True)
    assert end.status == "success" and last.completed == last.total > 0
    assert client.pull("hf.co/org/tiny:latest").status == "success" and names(server) == [
        "org/tiny"
    ]
    assert "tools" in client.show("org/tiny").capabilities and client.ps().models == []
    assert client.chat("ORG/tiny:latest", user("Hi"), options=SHORT).eval_count == 6

    assert "in 5 min" in quern("ps", "--port", server.port).stdout.splitlines()[1]
    assert json.loads(quern("ps", "--json", "--port", server.port).stdout)[0]["name"] == "org/tiny"
    quern("stop", "org/tiny", "--port", server.port)
    assert quern("ps", "--port", server.port).stderr == "No model is loaded.\n"
    assert "has org/tiny" in quern("stop", "x", "--port", server.port, check=False).stderr

    client.generate("org/tiny")
    assert client.delete("org/tiny").status == "success"
    assert names(server) == client.ps().models == [] and not quern("list").stdout


def test_a_pull_that_fails_says_why_and_one_that_is_left_is_resumed(machine, server):
    client = ollama_client(server)
    with pytest.raises(ollama.ResponseError, match="org/absent"):
        list(client.pull("org/absent", stream=True))
    with pytest.raises(ollama.ResponseError, match="Hugging Face"):
        client.pull("/etc/passwd")
    release = threading.Event()
    machine.hub.faults.append({"wait": release})
    leaving = server.send("/api/pull", {"model": "org/tiny"})
    assert machine.hub.held.wait(20) and names(server) == []
    waiting = server.send("/api/pull", {"model": "org/tiny"}).getresponse()
    assert "waiting" in json.loads(waiting.readline())["status"]
    leaving.close()
    release.set()
    assert json.loads(waiting.read().splitlines()[-1]) == {"status": "success"}
    assert names(server) == ["org/tiny"]


def test_a_derived_model_has_its_presets_and_keeps_its_weights(quern, server):
    client = ollama_client(server)
    client.pull("org/tiny")
    examples = [*user("One"), {"role": "assistant", "content": "Two"}]
    parameters = {"num_predict": 5, "temperature": 1.5, "seed": 3, "num_ctx": 8192}
    client.create(
        "pirate", from_="org/tiny", system="Arr", parameters=parameters, messages=examples
    )
    client.copy("pirate", "Copy:v2")
    client.create("pirate", from_="pirate", parameters={"num_predict": 2})
    assert names(server) == ["org/tiny", "Copy:v2", "pirate:latest"]

    def expected(system, **changes):
        messages = [{"role": "system", "content": system}, *examples, *user("Hi")]
        return answer(server, "org/tiny", messages, **parameters | changes)

    assert answer(server, "copy:v2", user("Hi")) == expected("Arr") != expected("Arr", seed=4)
    assert answer(server, "pirate", user("Hi")) == expected("Arr", num_predict=2)
    own = [{"role": "system", "content": "Be plain"}, *user("Hi")]
    assert answer(server, "copy:v2", own, seed=9) == expected("Be plain", seed=9)
    usage = server.post("/v1/chat/completions", model="copy:v2", messages=own)["usage"]
    assert usage["prompt_tokens"] == expected("Be plain")[0]
    assert server.metric("quern_model_loads_total") == 1
    shown = client.show("pirate")
    assert 'SYSTEM """Arr"""' in shown.modelfile and "num_predict 2" in shown.parameters
    reply = client.chat("copy:v2", user("Hi")).message.content
    assert quern("run", "copy:v2", "Hi", *ENGINE).stdout.rstrip("\n") == reply.rstrip("\n")

    with pytest.raises(ollama.ResponseError, match="uses the weights of org/tiny"):
        client.delete("org/tiny")
    client.delete("pirate")
    quern("rm", "copy:v2")
    assert names(server) == ["org/tiny"]


def test_a_record_of_version_1_is_read_and_a_damaged_one_can_be_deleted(quern, machine, server):
    ollama_client(server).pull("org/tiny")
    folder = machine.home / ".local/share/quern/models"
    folder.mkdir(parents=True)
    (folder / "me+old@v1.json").write_text(
        '{"version":1,"name":"me/old:v1","origin":"Hugging Face","source":"org/tiny",'
        '"presets":{"system":"Arr"}}'
    )
    (folder / "cut.json").write_text('{"version":1,"na')
    shutil.copy(folder / "me+old@v1.json", folder / "copied.json")
    assert names(server) == ["org/tiny", "me/old:v1"] and "cut cannot be" in quern("list").stderr
    assert server.post("/api/show", name="me/old:v1")["system"] == "Arr"
    ollama_client(server).delete("cut")
    quern("rm", "copied")
    assert [file.name for file in folder.iterdir()] == ["me+old@v1.json"]


@pytest.mark.parametrize(
    "body, code, words",
    [
        ({"model": "../x"}, 400, "a model's name"),
        ({"from": "/etc"}, 404, "not found"),
        ({"from": None}, 400, '"from" must'),
        ({"template": "{{ .Prompt }}"}, 400, "template"),
        ({"parameters": {"mirostat": 1}}, 400, "mirostat"),
        ({"parameters": {"top_p": "high"}}, 400, "top_p must"),
        ({"messages": [7]}, 400, "a role and text"),
    ],
)
def test_a_model_that_cannot_be_created_is_refused(server, body, code, words):
    ollama_client(server).pull("org/tiny")
    status, refusal = server.call("/api/create", {"model": "x", "from": "org/tiny"} | body)
    assert status == code and words in refusal["error"] and names(server) == ["org/tiny"]


def test_only_the_owner_changes_the_store(quern, server, tiny):
    pull, proxied = {"model": "org/tiny", "stream": False}, {"X-Forwarded-For": "192.0.2.1"}
    for path, method in [("pull", ""), ("create", ""), ("copy", ""), ("delete", "DELETE")]:
        assert server.call(f"/api/{path}", pull, headers=proxied, method=method)[0] == 403
    with Server.of_store(quern.path, "--api-key", "k") as locked:
        assert locked.call("/api/pull", pull)[0] == 401
        assert locked.call("/api/pull", pull, headers=proxied | {"x-api-key": "k"})[0] == 200
        assert "401" in quern("ps", "--port", locked.port, check=False).stderr
        quern("ps", "--port", locked.port, env={"QUERN_API_KEY": "k"})
    assert tiny.call("/api/delete", pull, method="DELETE")[0] == 404
    assert "only model" in quern("stop", "tiny", "--port", tiny.port, check=False).stderr


def test_the_models_of_ollama_are_used_in_place(quern, machine, server, test_data):
    weights = test_data / "SmolLM2-135M-Instruct.Q4_1.gguf"
    presets = {"system": b"Be brief.", "params": b'{"num_predict": 1, "stop": ["\\n"]}'}
    machine.add_to_ollama("registry.ollama.ai/library/smol/latest", model=weights, **presets)
    machine.add_to_ollama("hf.co/org/smol-GGUF/Q4_1", model=weights, template=b"{{ .Prompt }}")
    machine.add_to_ollama("registry.ollama.ai/me/tuned/v1", model=weights, adapter=b"lora")
    machine.add_to_ollama("registry.ollama.ai/library/other/1b", model=b"GGUF, but not really")
    machine.add_to_ollama("registry.ollama.ai/library/cut/1b").write_text('{"layers": [')
    before = machine.files(".ollama")
    assert names(server) == ["hf.co/org/smol-GGUF:Q4_1", "smol:latest"]
    server.wait_for_line("other:1b is not offered")
    listed = quern("list")
    assert "smol:latest" in listed.stdout and "from Ollama" in listed.stdout
    assert "me/tuned:v1 cannot be used: it has an ADAPTER" in listed.stderr
    assert "cut:1b cannot be used" in listed.stderr
    found = quern("path", "smol")
    assert weights.samefile(found.stdout.strip()) and "system prompt" in found.stderr
    assert quern("path", "hf.co/org/smol-GGUF:Q4_1").stderr == ""
    assert json.loads(quern("info", "smol", "--json").stdout)["architecture"] == "llama"

    client = ollama_client(server)
    spelt = [{"role": "system", "content": "Be brief."}, *user("Hi")]
    plain = answer(server, "hf.co/org/smol-GGUF:Q4_1", spelt, num_predict=1, temperature=0)
    assert answer(server, "smol", user("Hi"), temperature=0) == plain
    assert client.pull("smol").status == "success" and not machine.hub.requests
    with pytest.raises(ollama.ResponseError, match="belongs to Ollama"):
        client.delete("smol")
    client.create("smol", from_="smol", system="Mine")
    assert server.post("/api/show", model="smol")["system"] == "Mine"
    client.delete("smol")
    assert server.post("/api/show", model="smol")["system"] == "Be brief."
    assert machine.files(".ollama") == before


@pytest.mark.parametrize("moved", [False, True])
def test_the_models_of_lm_studio_are_used_in_place(quern, machine, server, tiny_model, moved):
    folder = "my modèls" if moved else ".lmstudio/models"
    shutil.copytree(tiny_model, machine.home / folder / "maker" / "tiny-mlx")
    ggufs = machine.home / folder / "maker" / "m-GGUF"
    ggufs.mkdir()
    for name in "m-Q8_0.gguf", "mmproj-F16.gguf", "downloading_m-Q4_0.gguf.part":
        (ggufs / name).write_bytes(b"x" * 10)
    if moved:
        (machine.home / ".lmstudio").mkdir()
        settings = {"downloadsFolder": str(machine.home / folder)}
        (machine.home / ".lmstudio" / "settings.json").write_text(json.dumps(settings))
    before = machine.files(folder)
    listed = [(each["name"], each["store"]) for each in json.loads(quern("list", "--json").stdout)]
    assert listed == [("maker/m-GGUF:Q8_0", "LM Studio"), ("maker/tiny-mlx", "LM Studio")]
    assert ollama_client(server).chat("maker/tiny-mlx", user("Hi"), options=SHORT).eval_count == 6
    assert "belongs to LM Studio" in quern("rm", "maker/tiny-mlx", check=False).stderr
    assert names(server) == ["maker/tiny-mlx"]
    assert machine.files(folder) == before
