#!/usr/bin/env python3
"""Starts replicas of `quern serve` behind vllm-router, all on this machine's loopback address.

Options that are not listed here go to each `quern serve`. Ctrl-C stops everything.
"""

import argparse
import importlib.util
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

HOST = "127.0.0.1"
ROUTER_SETTINGS = {
    "--policy": "cache_aware",
    # Chats with one system prompt all match one replica, until it has this many more than another.
    "--balance-abs-threshold": 8,
    # A retry prefers the same replica, so its breaker must open before the retries run out.
    "--cb-failure-threshold": 2,
    "--retry-max-retries": 5,
    "--cb-timeout-duration-secs": 10,
    "--health-check-interval-secs": 2,
    "--worker-startup-check-interval": 1,
    "--log-level": "warning",
}


def say(text: str) -> None:
    sys.stderr.write(text + "\n")
    sys.stderr.flush()


class Child:
    """A process whose lines are passed on under its name. A server's give away its address."""

    def __init__(self, name: str, command: Sequence[object]) -> None:
        self.name, self.url = name, ""
        # In a session of its own, so that Ctrl-C reaches it once, from here.
        self.process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        self.relay = threading.Thread(target=self._relay, daemon=True)
        self.relay.start()

    def _relay(self) -> None:
        for line in self.process.stdout or ():
            if not self.url and (match := re.search(r"listening on (http://\S+)", line)):
                self.url = match[1]
            if not re.search(r"^DEBUG: | INFO\x1b", line):  # the router ignores its --log-level
                say(f"[{self.name}] {line.rstrip()}")
        say(f"[{self.name}] ended with status {self.process.wait()}")

    def is_running(self) -> bool:
        return self.relay.is_alive()

    def wait_until_healthy(self) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while self.is_running():
            try:
                if self.url:
                    direct.open(f"{self.url}/health", timeout=10).close()
                    return
            except OSError:
                pass
            time.sleep(0.05)
        sys.exit(f"{self.name} did not start")

    def stop(self) -> None:
        """Lets open requests finish, unless Ctrl-C comes again."""
        self.process.terminate()
        try:
            self.relay.join()
        finally:
            self.process.kill()


def free_port(wanted: int = 0) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, wanted))
        except (OSError, OverflowError) as error:
            sys.exit(f"cannot listen on port {wanted}: {error}; choose another --port")
        return int(probe.getsockname()[1])


def share_of_machine(arguments: argparse.Namespace) -> list[object]:
    """Options for a replica's part of the cores and memory. Left alone, each would take all."""
    model, count = arguments.model, arguments.replicas
    info = [arguments.quern, "info", "--json", "--device", arguments.device, "--", model]
    result = subprocess.run(info, capture_output=True, text=True)
    if result.returncode and not Path(model).exists():
        if subprocess.run([arguments.quern, "pull", "--", model], stdout=sys.stderr).returncode:
            sys.exit(1)
        result = subprocess.run(info, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr.rstrip())
    plan = json.loads(result.stdout)
    memory = "--memory" if plan["device"] in ("cpu", "reference") else "--gpu-memory"
    share: list[object] = [memory, plan["memory_budget"] // count]
    if threads := re.search(r"(\d+) threads", plan["device_name"]):
        share += ["--threads", max(int(threads[1]) // count, 1)]
    return share


def hide_key() -> None:
    """Starts again with any key in the environment, since other users can list arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--api-key")
    found, rest = parser.parse_known_args()
    if found.api_key == "":
        parser.error("--api-key is empty")
    if found.api_key:
        start = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
        environment = os.environ | {"QUERN_API_KEY": found.api_key}
        os.execve(sys.executable, [sys.executable, *start, *rest], environment)


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, usage="%(prog)s MODEL [OPTIONS]", allow_abbrev=False
    )
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--replicas", type=int, default=2, help="how many (default: 2)")
    parser.add_argument("--port", type=int, default=8080, help="the router's (default: 8080)")
    parser.add_argument("--device", default="auto", help="as for quern serve")
    parser.add_argument("--quern", default="quern", help="the program to run")
    arguments, options = parser.parse_known_args()
    if arguments.replicas < 1:
        parser.error("--replicas must be at least 1")
    if any(option.split("=")[0] == "--host" for option in options):
        parser.error("--host is not taken: docs/guide/deployment.md shows how to span machines")
    return arguments, options


def main() -> None:
    hide_key()
    arguments, options = parse_arguments()
    if not importlib.util.find_spec("vllm_router"):
        sys.exit("vllm-router is missing: pip install -r deploy/requirements.txt")
    for stopper in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stopper, signal.default_int_handler)
    port = free_port(arguments.port)
    serve = [arguments.quern, "serve", "--device", arguments.device, "--host", HOST, "--port", 0]
    serve += [*share_of_machine(arguments), *options, "--", arguments.model]

    with ExitStack() as running:
        replicas = []
        for number in range(1, arguments.replicas + 1):
            replicas.append(replica := Child(f"replica {number}", serve))
            running.callback(replica.stop)
            replica.wait_until_healthy()
            say(f"{replica.name} is process {replica.process.pid}, at {replica.url}")

        command: list[object] = [sys.executable, "-m", "vllm_router.launch_router"]
        command += ["--host", HOST, "--port", port]
        command += ["--prometheus-host", HOST, "--prometheus-port", free_port()]
        command += [word for setting in ROUTER_SETTINGS.items() for word in setting]
        router = Child("router", [*command, "--worker-urls", *(each.url for each in replicas)])
        running.callback(router.stop)
        router.url = f"http://{HOST}:{port}"
        router.wait_until_healthy()
        say(f"the router is at {router.url}")

        while router.is_running() and any(replica.is_running() for replica in replicas):
            time.sleep(0.2)
        sys.exit("stopping, since the router or every replica has ended")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        pass
    except FileNotFoundError as missing:
        sys.exit(f"{missing.filename} was not found: install Quern, or name it with --quern")
