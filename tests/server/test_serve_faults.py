"""A GPU that is lost or full, and a disk that fails, in the middle of a server's replies."""

import shutil

import pytest
from serve_process import Server, events

from synthetic.families.gemma4 import experts, gemma4, value_is_key
from synthetic.tiny import TinyModel

pytestmark = pytest.mark.linux("it needs GNU's linker")

COMPLETE = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 20, "temperature": 0, "ignore_eos": True}
LONG = SHORT | {"max_tokens": 4000}


@pytest.fixture(scope="module")
def mixture(tiny_model, tmp_path_factory):
    config = gemma4(64, 2, 2, 2, 64, **value_is_key(2, 1), **experts(64, 4, 256))
    config |= {"vocab_size": 272, "max_position_embeddings": 4096}
    folder = TinyModel(config).write(tmp_path_factory.mktemp("faults") / "mixture")
    shutil.copy(tiny_model / "tokenizer.json", folder)
    return folder


@pytest.fixture
def fault(tmp_path):
    return tmp_path / "fault"


@pytest.fixture
def server(build_dir, mixture, fault):
    """Its budgets hold only some of the experts, on the GPU and on the host alike."""
    options = ["--gpu-memory", "266M", "--memory", "382M", "--context", 4096, "--batch", 16]
    program, env = build_dir / "tests" / "quern_faulty", {"QUERN_TEST_FAULT": str(fault)}
    with Server.of(program, mixture, *options, "--threads", 1, env=env) as started:
        yield started


def stream_until_error(server):
    """The message that ends a long reply, after some of its text."""
    response = server.send(COMPLETE, LONG | {"stream": True}).getresponse()
    *tokens, last = events(response)
    assert response.status == 200 and tokens and all("choices" in token for token in tokens)
    return last["error"]["message"]


def test_a_lost_gpu_ends_all_requests_and_health_says_so(server, fault):
    assert server.call("/health")[0] == 200
    fault.write_text("lost")
    assert "(mock GPU) is lost" in stream_until_error(server)
    for path, body in ("/health", None), (COMPLETE, SHORT):
        status, answer = server.call(path, body)
        assert status >= 500 and "(mock GPU) is lost" in answer["error"]["message"]
    server.wait_for_line("is lost")


@pytest.mark.parametrize(
    ("kind", "words"), [("full", "out of memory"), ("disk", "Input/output error")]
)
def test_the_server_goes_on_after_a_fault_that_passes(server, fault, mixture, kind, words):
    before = server.post(COMPLETE, **SHORT)["choices"]
    fault.write_text(kind)
    message = stream_until_error(server)
    assert words in message and str(mixture.parent) not in message
    assert server.call("/health")[0] == 200
    fault.unlink()
    assert server.post(COMPLETE, **SHORT, cache_salt="afresh")["choices"] == before
