"""Real llama.cpp and Ollama servers, and the comparison of their answers with those of transformers."""

import json
import os
import subprocess
import urllib.request
import uuid
from contextlib import contextmanager

import pytest
import torch

from tests.kit import installs
from tests.kit.parts import until
from tests.kit.servers import free_ports

HARD_TEXT = "I'LL pay $12345.67,  naïve   CamelCase 日本語 🦙\n\n\tdef f(x):\r\n    return <table> x"
CONVERSATION = [
    {"role": "user", "content": HARD_TEXT},
    {"role": "assistant", "content": "red green"},
    {"role": "user", "content": "north é"},
]


@contextmanager
def _server(command, port, health, log, environment=None, key=""):
    """Yields a function that posts JSON to a path of the server, and returns the answer."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def request(path, body=None):
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        query = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
        with opener.open(query, timeout=120) as answer:
            return json.load(answer)

    def is_ready():
        assert process.poll() is None, log.read_text(errors="replace")[-3000:]
        try:
            return request(health)
        except OSError:
            return None

    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, env=environment) as process:
        try:
            until(is_ready, str(command[0]), pause=0.05)
            yield request
        finally:
            process.terminate()


def llama_server(model, folder):
    (port,) = free_ports(1)
    key = uuid.uuid4().hex
    command = [installs.conda_program(installs.LLAMA_CPP, "llama-server"), "--model", model, "--jinja", "--offline"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--api-key", key, "--threads", "1", "--parallel", "1"]
    # With these, nothing is rounded beyond what the file asks for.
    command += ["--ctx-size", "512", "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
    return _server(command, port, "/health", folder / "llama-server.log", key=key)


@contextmanager
def ollama(modelfile, folder):
    """Serves the Modelfile's model as `tuned`."""
    (port,) = free_ports(1)
    program = installs.conda_program(installs.OLLAMA, "ollama")
    environment = os.environ | {"HOME": str(folder), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    with _server([program, "serve"], port, "/api/version", folder / "ollama.log", environment) as request:
        done = subprocess.run([program, "create", "tuned"], cwd=modelfile.parent, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr
        yield request


def prompt_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def assert_same_answer(request, model, tokenizer, messages, tolerance=0.02, tokens=6):
    """Asserts the same prompt, and at each step of llama.cpp's greedy answer the same top log-probabilities.

    Where two tokens are closer than the tolerance, either may come first.
    """
    ids = prompt_ids(tokenizer, messages)
    text = request("/apply-template", {"messages": messages})["prompt"]
    assert request("/tokenize", {"content": text, "add_special": True})["tokens"] == ids, text

    # The server fails on the broken UTF-8 that a random model writes. A grammar leaves the probabilities as they are.
    options = {"n_predict": 1, "n_probs": 5, "grammar": "root ::= [a-z]+"}
    for _ in range(tokens):
        top = request("/completion", {"prompt": ids} | options)["completion_probabilities"][0]["top_logprobs"]
        with torch.no_grad():
            expected = model(input_ids=torch.tensor([ids]), logits_to_keep=1).logits[0, -1].float().log_softmax(-1)
        assert len(top) == 5
        assert top[0]["logprob"] == pytest.approx(expected.max().item(), abs=tolerance)
        for candidate in top:
            assert candidate["logprob"] == pytest.approx(expected[candidate["id"]].item(), abs=tolerance)
        ids.append(top[0]["id"])
