#!/usr/bin/env python3
"""Many clients at once, with hang-ups and bad requests among them.

Every answer must equal, to its log-probabilities, that of the same request alone and uncached.
With several models, each request names one at random.

    python3 bench/serve_soak.py MODEL... --clients 64 --seconds 600 [options of quern serve]
"""

import argparse
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from serve_process import Server, events, wait_for

PATH = "/v1/chat/completions"
WORDS = "mill stone grain wheel river flour bread turn water sack".split()  # noqa: SIM905
BAD_BODIES = [
    b'{"messages": [{"role": "user", "content": "cut sh',
    b'{"messages": "text"}',
    b'{"messages": [{"role": "user", "content": "caf\xe9"}]}',
    b'{"messages": [{"role": "user", "content": "x"}], "temperature": -1}',
    b"[" * 500,
    b"",
]

Request = dict[str, Any]
Answer = tuple[str, list[tuple[str, float]], str]


def prose(dice: random.Random, words: int) -> str:
    return " ".join(dice.choices(WORDS, k=words))


def make_requests(count: int) -> list[Request]:
    """Chats that share starts of several lengths, greedy and sampled."""
    dice = random.Random(0)
    systems = [prose(dice, words) for words in (3, 20, 60)]
    return [
        {
            "messages": [
                {"role": "system", "content": dice.choice(systems)},
                {"role": "user", "content": prose(dice, dice.randint(1, 30))},
            ],
            "max_tokens": dice.randint(1, 40),
            "temperature": dice.choice([0, 1]),
            "seed": seed,
            "logprobs": True,
        }
        for seed in range(count)
    ]


def ask(server: Server, request: Request, stream: bool) -> Answer:
    connection = server.send(PATH, request | {"stream": stream})
    response = connection.getresponse()
    if response.status != 200:
        raise RuntimeError(f"status {response.status}: {response.read()!r}")
    choices = [
        part["choices"][0] for part in (events(response) if stream else [json.load(response)])
    ]
    connection.close()
    text = "".join(
        choice["delta" if stream else "message"].get("content", "") for choice in choices
    )
    scores = [
        (s["token"], s["logprob"]) for choice in choices for s in choice["logprobs"]["content"]
    ]
    if not all(-9999 < logprob <= 0 for _, logprob in scores):
        raise RuntimeError(f"a log-probability is not finite: {scores}")
    return text, scores, choices[-1]["finish_reason"]


def hang_up(server: Server, request: Request, dice: random.Random) -> None:
    """Its prompt ends in new text, which keeps the cache turning over."""
    messages = [request["messages"][0], {"role": "user", "content": prose(dice, 30)}]
    stream = dice.random() < 0.5
    connection = server.send(PATH, request | {"messages": messages, "stream": stream})
    if stream and dice.random() < 0.5:
        with connection.getresponse() as response:
            list(zip(range(3), events(response), strict=False))
    else:
        time.sleep(dice.random() * 0.05)
    connection.close()


def run_client(
    server: Server, cases: list[tuple[Request, Answer]], seed: int, deadline: float
) -> Counter[str]:
    dice, counts = random.Random(seed), Counter[str]()
    while time.monotonic() < deadline:
        request, expected = dice.choice(cases)
        kind = dice.choices(["answers", "hang-ups", "bad requests"], [6, 3, 1])[0]
        counts[kind] += 1
        if kind == "hang-ups":
            hang_up(server, request, dice)
        elif kind == "bad requests":
            if (status := server.call(PATH, dice.choice(BAD_BODIES))[0]) != 400:
                raise RuntimeError(f"a bad request got status {status}")
        elif (answer := ask(server, request, dice.random() < 0.5)) != expected:
            raise RuntimeError(f"{request} gave\n{answer}\nbut alone\n{expected}")
    return counts


def peak_memory(server: Server, seconds: float) -> tuple[int, int]:
    """The most MiB that were resident, and in the KV cache, during the next `seconds`."""
    end, resident, cache = time.monotonic() + seconds, 0, 0.0
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 1))
        metrics = server.metrics()
        resident = max(resident, server.resident_bytes())
        cache = max(cache, metrics["quern_kv_active_bytes"] + metrics["quern_kv_cached_bytes"])
    return resident >> 20, int(cache) >> 20


def soak(server: Server, clients: int, seconds: float, requests: int = 24) -> dict[str, Any]:
    """Raises at a wrong answer. Returns counts, and peak memory in each tenth of the run."""
    names = [model["id"] for model in server.call("/v1/models")[1]["data"]]
    named = [request | {"model": name} for name in names for request in make_requests(requests)]
    cases = [
        (request, ask(server, request | {"cache_prompt": False}, stream=False)) for request in named
    ]
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(clients) as pool:
        runs = [pool.submit(run_client, server, cases, seed, deadline) for seed in range(clients)]
        resident, cache = zip(*(peak_memory(server, seconds / 10) for _ in range(10)), strict=True)
        counts = sum((run.result() for run in runs), Counter[str]())
    wait_for(lambda: server.metric("quern_kv_active_bytes") == 0, "every page to be let go")
    loads = int(server.metric("quern_model_loads_total"))
    return {**counts, "loads": loads, "resident MiB": resident, "KV cache MiB": cache}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--quern", type=Path, default=Path("build/quern"))
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=600)
    arguments, options = parser.parse_known_args()
    with Server.of(arguments.quern, *arguments.models, "--device", "cpu", *options) as server:
        print(json.dumps(soak(server, arguments.clients, arguments.seconds)))


if __name__ == "__main__":
    main()
