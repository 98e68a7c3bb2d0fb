"""`tunelet serve`, through OpenAI's own client, against plain peft."""

import json
import os
import signal
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from tests.kit import gang, results, tiny
from tests.kit.local import TUNELET
from tunelet import Client
from tunelet_cli.manifest import UserError
from tunelet_cli.results.fetch import find
from tunelet_cli.results.loading import open_result
from tunelet_cli.serve.completions import Completions
from tunelet_cli.serve.server import Server, serve

pytestmark = pytest.mark.slow

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "north é"}
TOKENIZER = tiny.tokenizer()
EOS_TOKENS = [1, 2]


def client_of(url, key):
    return openai.OpenAI(
        base_url=url, api_key=key, max_retries=0, http_client=openai.DefaultHttpxClient(trust_env=False)
    )


@pytest.fixture(scope="module")
def output(tiny_model, tiny_data, tmp_path_factory):
    sections = {"data": {"systemPrompt": SYSTEM["content"]}, "training": gang.TRAINING | {"learningRate": 0.03}}
    return gang.train(tmp_path_factory.mktemp("job"), tiny_model, tiny_data, **sections)


@pytest.fixture(scope="module")
def peft(output, tiny_model):
    return results.load_strictly(tiny_model, output / "final")


@pytest.fixture(scope="module")
def client(output):
    key = uuid.uuid4().hex
    command = [TUNELET, "serve", output, "--port=0", "--max-new-tokens=24"]
    environment = os.environ | {"TUNELET_API_KEY": key}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield client_of(process.stdout.readline().strip(), key)
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130


def chat(client, messages=(QUESTION,), **options):
    return client.chat.completions.create(messages=messages, **{"model": "tuned", "temperature": 0} | options)


def content(client, *arguments, **options):
    return chat(client, *arguments, **options).choices[0].message.content


def streamed(client, **options):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chat(client, stream=True, **options))


def prompt_of(*messages):
    return TOKENIZER.apply_chat_template(list(messages), add_generation_prompt=True)["input_ids"]


def generate(model, prompt, **options):
    options = {"max_new_tokens": 24, "eos_token_id": EOS_TOKENS} | options
    return model.generate(input_ids=torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


def text_of(ids):
    return TOKENIZER.decode(ids, skip_special_tokens=True)


def test_the_tuned_and_the_base_model_answer_as_plain_peft_does(client, peft):
    assert [model.id for model in client.models.list()] == ["tuned", "base"]
    assert client.models.retrieve("base").id == "base"
    prompt = prompt_of(SYSTEM, QUESTION)
    tuned = generate(peft, prompt)
    with peft.disable_adapter():
        base = generate(peft, prompt)
    assert tuned != base
    assert content(client, model="base") == text_of(base)

    answer = chat(client)
    assert answer.choices[0].message.content == text_of(tuned)
    assert answer.choices[0].finish_reason == "length"
    assert answer.usage.prompt_tokens == len(prompt)
    assert answer.usage.completion_tokens == len(tuned)
    assert answer.usage.total_tokens == len(prompt) + len(tuned)


def test_a_requests_own_system_prompt_replaces_the_jobs(client, peft):
    messages = [{"role": "system", "content": "Other."}, QUESTION, {"role": "assistant", "content": "red"}, QUESTION]
    assert content(client, messages, max_completion_tokens=5) == text_of(
        generate(peft, prompt_of(*messages), max_new_tokens=5)
    )


def test_a_completion_continues_the_text_without_a_template(client, peft):
    expected = text_of(generate(peft, TOKENIZER("red é").input_ids, max_new_tokens=9))
    options = {"model": "tuned", "prompt": "red é", "temperature": 0, "max_tokens": 9}
    assert client.completions.create(**options).choices[0].text == expected
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**options, stream=True)) == expected


def test_a_stream_adds_up_to_the_same_answer(client):
    whole = chat(client)
    with client.chat.completions.stream(
        model="tuned", messages=[QUESTION], temperature=0, stream_options={"include_usage": True}
    ) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
        joined = stream.current_completion_snapshot
    assert len(deltas) > 5
    assert joined.choices[0].message.role == "assistant"
    assert joined.choices[0].message.content == whole.choices[0].message.content
    assert joined.choices[0].finish_reason == whole.choices[0].finish_reason
    assert joined.usage == whole.usage


def test_a_character_of_several_tokens_is_streamed_whole(client):
    first, second = TOKENIZER("é", add_special_tokens=False).input_ids
    options = {"logit_bias": {first: 100, second: 100}, "temperature": 2, "seed": 0, "frequency_penalty": 2}
    assert "é" in content(client, **options)
    assert streamed(client, **options) == content(client, **options)


def test_a_stop_text_ends_the_answer_and_no_part_of_it_is_streamed(client):
    options = {"temperature": 1, "seed": 1, "logit_bias": dict.fromkeys(TOKENIZER("abcdefgh").input_ids[1:], 100)}
    whole = content(client, **options)
    stop = whole[6:10]
    expected = whole[: whole.index(stop)]
    assert expected
    answer = chat(client, stop=[stop, whole[:3] + "never"], **options)
    assert answer.choices[0].message.content == expected
    assert answer.choices[0].finish_reason == "stop"
    assert answer.usage.completion_tokens == len(expected + stop)
    assert streamed(client, stop=stop, **options) == expected


def test_the_token_that_ends_a_turn_ends_the_answer(client):
    answer = chat(client, logit_bias={TOKENIZER.convert_tokens_to_ids("<|end|>"): 100})
    assert answer.choices[0].message.content == ""
    assert answer.choices[0].finish_reason == "stop"
    assert answer.usage.completion_tokens == 1


@pytest.mark.parametrize("options", [{}, {"temperature": 0.6}, {"top_p": 0.5}, {"top_k": 3}], ids=str)
def test_sampling_equals_pefts_with_the_same_seed(options, client, peft):
    settings = {"temperature": 1.0, "top_k": 0} | options
    torch.manual_seed(7)
    expected = generate(peft, prompt_of(SYSTEM, QUESTION), do_sample=True, **settings)
    assert content(client, seed=7, extra_body=settings) == text_of(expected)


def test_without_a_seed_answers_differ(client):
    assert len({content(client, model="base", temperature=2) for _ in range(3)}) > 1


@pytest.mark.parametrize(("frequency", "presence"), [(0.7, 0), (0, 1.5)])
def test_the_penalties_follow_openais_formula(frequency, presence, client, peft):
    prompt = prompt_of(SYSTEM, QUESTION)
    answer = []
    while len(answer) < 24 and not set(answer) & set(EOS_TOKENS):
        logits = peft(input_ids=torch.tensor([prompt + answer])).logits[0, -1].detach()
        for token in set(answer):
            logits[token] -= frequency * answer.count(token) + presence
        answer.append(logits.argmax().item())
    assert text_of(answer) != content(client)
    assert text_of(answer) == content(client, frequency_penalty=frequency, presence_penalty=presence)


def test_requests_at_the_same_time_do_not_mix_their_models(client):
    names = ["tuned", "base"] * 3
    expected = [content(client, model=name) for name in names]
    with ThreadPoolExecutor(len(names)) as threads:
        assert list(threads.map(lambda name: content(client, model=name), names)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 2}, "does not support n"),
        ({"logprobs": True}, "does not support logprobs"),
        ({"response_format": {"type": "json_object"}}, "does not support response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"temperature": -1}, "temperature"),
        ({"stop": ""}, "stop"),
        ({"logit_bias": {262: 1}}, "a token that the model does not have"),
        ({"chat_template_kwargs": {"thinking": True}}, "has no variable thinking"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "does not show tools"),
        ({"messages": [QUESTION | {"name": "me"}]}, "does not support name"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text"),
        ({"messages": [{"role": "user", "content": "a" * 3000}]}, "the model's context is 2048"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_refused(options, message, stream, client):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(client, stream=stream, extra_body=options)


def test_values_that_ask_for_nothing_are_accepted(client):
    assert content(client, n=1, logprobs=False, stop=None, response_format={"type": "text"}) == content(client)


def test_other_models_paths_keys_and_web_pages_are_refused(client):
    with pytest.raises(openai.NotFoundError, match="tuned or base"):
        chat(client, model="gpt")
    with pytest.raises(openai.NotFoundError, match="/v1/completions"):
        client.embeddings.create(model="tuned", input="a")
    with pytest.raises(openai.AuthenticationError):
        chat(client.with_options(api_key="other"))
    for header in ("Host", "Origin"):
        with pytest.raises(openai.PermissionDeniedError):
            chat(client, extra_headers={header: "example.com"})


def test_a_port_that_is_in_use_is_named(client, output):
    with pytest.raises(UserError, match="give another --port"):
        serve(find(str(output), Client(), False, None, None), None, client.base_url.port, 1)


TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}}}
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"n": 7}'}}


@pytest.fixture(scope="module")
def tool_client(tiny_model, tmp_path_factory):
    """A whole model that knows one conversation by heart. Its template ends a turn with text, and with no token."""
    folder = tmp_path_factory.mktemp("tools")
    call = {"role": "assistant", "tool_calls": [CALL]}
    messages = [QUESTION, call, {"role": "tool", "content": "9"}, {"role": "assistant", "content": "Nine."}]
    (folder / "data.jsonl").write_text(json.dumps({"messages": messages, "tools": [TOOL]}))
    training = {"maxSteps": 150, "globalBatchSize": 1, "learningRate": 0.01}
    sections = {"method": "full", "data": {"chatTemplate": "chatml"}, "training": training}
    output = gang.train(folder, tiny_model, folder / "data.jsonl", **sections)
    key = uuid.uuid4().hex
    with open_result(find(str(output), Client(), False, None, None), None) as local, Server(0, key) as server:
        server.completions = Completions(local, 100, owns_process=False)
        threading.Thread(target=server.serve_forever).start()
        yield client_of(f"http://127.0.0.1:{server.server_port}/v1", key)
        server.shutdown()


def test_a_tool_is_called_and_its_result_is_used(tool_client):
    assert [model.id for model in tool_client.models.list()] == ["tuned"]
    choice = chat(tool_client, tools=[TOOL]).choices[0]
    assert choice.finish_reason == "tool_calls"
    assert choice.message.content is None
    (call,) = choice.message.tool_calls
    assert call.function.model_dump() == CALL["function"]

    result = {"role": "tool", "tool_call_id": call.id, "content": "9"}
    choice = chat(tool_client, [QUESTION, choice.message, result], tools=[TOOL]).choices[0]
    assert choice.message.content == "Nine."
    assert choice.finish_reason == "stop"


def test_a_tool_call_is_streamed(tool_client):
    chunks = [chunk.choices[0] for chunk in chat(tool_client, tools=[TOOL], stream=True)]
    assert chunks[0].delta.tool_calls[0].index == 0
    assert chunks[0].delta.tool_calls[0].function.model_dump() == CALL["function"]
    assert chunks[-1].finish_reason == "tool_calls"


def test_a_client_that_leaves_ends_its_generation(tool_client):
    passes = []
    hook = torch.nn.modules.module.register_module_forward_hook(lambda module, *_: passes.append(type(module).__name__))
    only_a = {TOKENIZER.convert_tokens_to_ids("a"): 100}
    with hook:
        with chat(tool_client, stream=True, max_tokens=1500, logit_bias=only_a) as stream:
            next(stream)
        chat(tool_client, max_tokens=1)  # It waits for the other request to end.
    assert 2 <= passes.count("LlamaForCausalLM") < 1500
