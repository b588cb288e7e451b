"""The recipe in examples/, in a real LiteLLM proxy in front of a scripted server."""

import json
import os
import select
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import openai
import pytest
import yaml

from tests.support.docs import ROOT
from tests.support.fixable_models import (
    AHOY,
    FORMAT,
    briefly_fixed,
    needs_a_reminder,
    pirate,
    quoting,
    suite_of,
)
from tests.support.loopback import Handler, Loopback
from tests.support.servers import free_port

KEY = "sk-integration-key-0123"
SYSTEM = {"role": "system", "content": f"You work at a hotel.\n\n{AHOY}"}
CHAT = [SYSTEM, {"role": "user", "content": "Is the café open?"}]
REMINDED = [SYSTEM, {"role": "user", "content": f"{AHOY}\n\nIs the café open?"}]
# Without these, LiteLLM downloads its tables of prices and of headers as it starts.
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}


class Streaming(Handler):
    """Sends a completion as server-sent events, one word in each, where the request asks for a stream."""

    def send(self, status, body, headers=None, drips=0):
        if not self.server.calls[-1].body.get("stream"):
            return super().send(status, body, headers, drips)
        choices = [
            {"delta": {"content": f"{word} "}} for word in body["choices"][0]["message"]["content"].split()
        ]
        choices.append({"delta": {}, "finish_reason": "stop"})
        events = [json.dumps({"id": "1", "choices": [{"index": 0, **choice}]}) for choice in choices]
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Connection", "close")
        self.end_headers()
        return self.wfile.write("".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode())


def copy_recipe(folder, base_url, **more_models):
    """Copy the recipe with that server behind it. Each further model name has a fix's folder, or None."""
    shutil.copy(ROOT / "examples/litellm_hook.py", folder)
    config = yaml.safe_load((ROOT / "examples/litellm.yml").read_text())
    (model,) = config["model_list"]
    model["litellm_params"]["api_base"] = base_url
    for name, fix in more_models.items():
        info = {"model_info": {"attnprobe_fix": fix}} if fix else {}
        config["model_list"].append(
            {"model_name": name, "litellm_params": {**model["litellm_params"]}, **info}
        )
    (folder / "litellm.yml").write_text(yaml.safe_dump(config))


def write_fix(folder, suite, **fix):
    folder.mkdir()
    (folder / "suite.yaml").write_text(yaml.safe_dump({**suite, "fixes": [{"rule": "format", **fix}]}))


@contextmanager
def litellm(folder):
    """Yield the proxy's process and a client of it. On exit, check that it asked for no outside address."""
    port = free_port()
    command = [
        os.environ["LITELLM"],
        "--config",
        folder / "litellm.yml",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with socket.create_server(("127.0.0.1", 0)) as outside, (folder / "log").open("w") as log:
        address = f"http://127.0.0.1:{outside.getsockname()[1]}"
        proxies = {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1"}
        proxies |= {name.upper(): value for name, value in proxies.items()}
        environment = {**os.environ, **OFFLINE, **proxies, "LITELLM_MASTER_KEY": KEY}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Compiling LiteLLM is most of a start.
        with subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process:
            try:
                yield (
                    process,
                    openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0),
                )
            finally:
                process.terminate()
        assert select.select([outside], [], [], 0)[0] == []


@pytest.fixture(scope="module")
def upstream():
    with Loopback(lambda call: "Ahoy! It is." if AHOY in call.texts[-1] else "It is.") as running:
        running.RequestHandlerClass = Streaming
        yield running


@pytest.fixture(scope="module")
def client(upstream, tmp_path_factory):
    run, folder = tmp_path_factory.mktemp("run"), tmp_path_factory.mktemp("gateway")
    briefly_fixed(run, suite_of(), pirate(needs_a_reminder))
    shutil.move(run / "fix", folder / "found")  # This one reminds only in long prompts.
    write_fix(folder / "fix", suite_of(), remind=True)
    write_fix(folder / "documents", quoting(FORMAT), remind=True)
    copy_recipe(folder, upstream.entry()["base_url"], plain=None, found="found", documents="documents")
    # `serving` waits on /health, for which LiteLLM wants a key and calls every model.
    with litellm(folder) as (process, client):
        deadline = time.monotonic() + 120
        while True:
            with suppress(openai.APIConnectionError):
                client.models.list()
                break
            assert process.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[
                -3000:
            ]
            time.sleep(0.3)
        yield client


@pytest.fixture
def calls(upstream):
    upstream.calls.clear()
    return upstream.calls


@pytest.mark.parametrize(
    ("model", "sent", "reply"), [("support-agent", REMINDED, "Ahoy! It is."), ("plain", CHAT, "It is.")]
)
def test_only_the_model_name_with_a_fix_gets_it(client, calls, model, sent, reply):
    response = client.chat.completions.create(model=model, messages=CHAT, temperature=0.5)
    assert [(call.body["messages"], call.body["temperature"]) for call in calls] == [(sent, 0.5)]
    assert response.choices[0].message.content == reply


def test_a_streamed_request_gets_the_fix_and_stays_a_stream(client, calls):
    chunks = client.chat.completions.create(model="support-agent", messages=CHAT, stream=True)
    assert list(filter(None, (chunk.choices[0].delta.content for chunk in chunks))) == [
        "Ahoy! ",
        "It ",
        "is. ",
    ]
    assert [call.body["messages"] for call in calls] == [REMINDED]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_without_the_rule_is_a_400_that_names_it(client, calls, stream):
    with pytest.raises(openai.BadRequestError, match="does not hold the rule format"):
        client.chat.completions.create(model="support-agent", messages=CHAT[1:], stream=stream)
    assert calls == []


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/responses", {"input": CHAT}),
        ("/messages", {"system": SYSTEM["content"], "messages": CHAT[1:], "max_tokens": 8}),
        ("/completions", {"prompt": AHOY}),
    ],
)
def test_another_api_is_refused_and_not_served_without_the_fix(client, calls, path, body):
    with pytest.raises(openai.BadRequestError, match="needs /v1/chat/completions"):
        client.post(path, cast_to=object, body={"model": "support-agent", **body})
    assert calls == []


def test_a_folder_that_fix_wrote_works_where_it_was_moved_to(client, calls):
    for tokens in (20, 300):
        client.chat.completions.create(model="found", messages=CHAT, extra_body={"prompt_tokens": tokens})
    assert [call.body["messages"] for call in calls] == [CHAT, REMINDED]


def test_a_client_passes_what_the_fix_needs_and_the_model_does_not_get_it(client, calls):
    messages = [SYSTEM, {"role": "user", "content": "It opens at 8.\n\nIs it open?"}]
    with pytest.raises(openai.BadRequestError, match="question="):
        client.chat.completions.create(model="documents", messages=messages)
    client.chat.completions.create(
        model="documents", messages=messages, extra_body={"question": "Is it open?"}
    )
    (call,) = calls
    assert call.texts[-1] == f"It opens at 8.\n\n{AHOY}\n\nIs it open?" and "question" not in call.body


def test_the_proxy_does_not_start_with_a_fix_that_it_could_apply_only_in_part(upstream, tmp_path):
    write_fix(tmp_path / "fix", suite_of(), remind=True, retry=2)
    copy_recipe(tmp_path, upstream.entry()["base_url"])
    with litellm(tmp_path) as (process, _):
        assert process.wait(120) != 0
    assert "this hook changes only the prompt" in (tmp_path / "log").read_text()
