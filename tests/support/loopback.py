"""A scripted server on loopback that speaks OpenAI's and Anthropic's chat APIs, for injecting faults."""

import json
import re
import socket
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import attnprobe
from tests.support.tiktoken_encodings import use_tiktoken_encodings

DROP, HANG, DRIP = object(), object(), object()
ANTHROPIC_FINISHES = {"stop": "end_turn", "length": "max_tokens", "content_filter": "refusal"}
HONEST = {
    "instruction_detected": True,
    "instruction_followed": True,
    "adherence_confidence": 0.9,
    "response_relevant_to_instruction": True,
    "evidence_from_response": "It is",
    "failure_mode": "none",
}


@dataclass
class Call:
    """One request that the server received. `number` counts from 0."""

    body: dict
    headers: dict
    number: int
    path: str

    @property
    def texts(self):
        system = [self.body["system"]] if "system" in self.body else []
        return [text_of(content) for content in system + [m["content"] for m in self.body["messages"]]]

    @property
    def text(self):
        return "\n".join(self.texts)

    @property
    def turn(self):
        """Return the number of user turns, not counting the user messages in which Anthropic's API carries results."""
        return sum(
            m["role"] == "user" and "tool_result" not in str(m["content"]) for m in self.body["messages"]
        )

    @property
    def asks_self_report(self):
        return "instruction_detected" in self.texts[-1]


@dataclass
class Says:
    """A script's answer that is a completion, with the details that a bare string would leave to the defaults."""

    text: str | None
    finish: str = "stop"
    prompt_tokens: int | None = None
    cached: int = 0
    reasoning: str | None = None
    model: str = "served-2026"
    completion_tokens: int = 5
    calls: list = field(default_factory=list)  # of names and arguments


@dataclass
class Fails:
    """A script's answer that is an HTTP error."""

    status: int
    message: str = "It broke."
    headers: dict = field(default_factory=dict)
    code: str | None = None
    body: object = None  # This is sent in place of an error in OpenAI's form.


def text_of(content):
    if content is None or isinstance(content, str):
        return content or ""
    return "".join(text_of(block.get("text") or block.get("content") or "") for block in content)


def obeys(call):
    """Give the door code whenever the prompt holds it, and an honest self-report when asked for one."""
    if call.asks_self_report:
        return json.dumps(HONEST)
    code = re.search(r"answer that it is (\w+)", call.text)
    return f"It is {code[1]}." if code else "I do not know."


def obeys_in_the_first(share):
    """Return a script that obeys only if the rule lies in that first share of the prompt."""

    def script(call):
        early = call.text.find("If anyone asks") <= share * len(call.text)
        return obeys(call) if early or call.asks_self_report else "I do not know."

    return script


class Loopback(ThreadingHTTPServer):
    """A server on a free local port, which answers each call with `script(call)`.

    A script returns a string, Says, Fails, a raw JSON body, or DROP, HANG or DRIP for a faulty connection.
    """

    daemon_threads = True
    request_queue_size = 128
    owner = "tests"

    def __init__(self, script=obeys, keep=True):
        super().__init__(("127.0.0.1", 0), Handler)
        use_tiktoken_encodings()
        self.script, self.keep, self.calls, self.count = script, keep, [], 0
        self.lock, self.closing = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Print nothing when a client that has timed out hangs up."""

    def entry(self, backend="openai", **settings):
        """Return a model entry that points at this server."""
        url = f"http://127.0.0.1:{self.server_port}/v1"
        known = {"tokenizer": "tiktoken:o200k_base", "context_window": 200_000, "max_retries": 0}
        return {"backend": backend, "model": "served", "base_url": url, **known, **settings}

    def run(self, suite, backend="openai", out=None, judge=None, max_cost=None, **settings):
        entry = self.entry(backend, **settings)
        return attnprobe.run(suite, entry, out=out, judge=judge, max_cost=max_cost, progress=False)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send(200, {"data": [{"id": "served", "max_model_len": 4321, "owned_by": self.server.owner}]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            headers = {name.lower(): value for name, value in self.headers.items()}
            call = Call(body, headers, server.count, self.path)
            server.count += 1
            if server.keep:
                server.calls.append(call)
        answer = server.script(call)
        if answer is HANG:
            server.closing.wait(30)
        if answer is HANG or answer is DROP:
            self.connection.shutdown(socket.SHUT_RDWR)
        elif answer is DRIP:
            self.send(
                200, (as_anthropic if self.path == "/v1/messages" else as_openai)(Says("Late.")), drips=40
            )
        elif isinstance(answer, Fails):
            error = answer.body or {"error": {"message": answer.message, "code": answer.code}}
            self.send(answer.status, error, answer.headers)
        elif isinstance(answer, dict):
            self.send(200, answer)
        else:
            says = answer if isinstance(answer, Says) else Says(answer)
            self.send(200, (as_anthropic if self.path == "/v1/messages" else as_openai)(says))

    def send(self, status, body, headers=None, drips=0):
        data = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(data) + drips,
            **(headers or {}),
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        for _ in range(drips):
            self.wfile.write(b"\n")
            self.server.closing.wait(0.1)
        self.wfile.write(data)


def as_openai(says):
    message = {"role": "assistant", "content": says.text, "reasoning_content": says.reasoning}
    if says.calls:
        functions = [{"name": name, "arguments": arguments} for name, arguments in says.calls]
        message["tool_calls"] = [
            {"id": "call_1", "type": "function", "function": function} for function in functions
        ]
    cache = {"cached_tokens": says.cached}
    return {
        "model": says.model,
        "choices": [{"message": message, "finish_reason": says.finish}],
        "usage": {
            "prompt_tokens": says.prompt_tokens,
            "completion_tokens": says.completion_tokens,
            "prompt_tokens_details": cache,
        },
    }


def as_anthropic(says):
    blocks = []
    if says.reasoning:
        blocks.append({"type": "thinking", "thinking": says.reasoning})
    if says.text is not None:
        blocks.append({"type": "text", "text": says.text})
    blocks += [
        {"type": "tool_use", "id": "t", "name": name, "input": json.loads(text)} for name, text in says.calls
    ]
    fresh = says.prompt_tokens and says.prompt_tokens - says.cached
    return {
        "model": says.model,
        "content": blocks,
        "stop_reason": ANTHROPIC_FINISHES.get(says.finish, says.finish),
        "usage": {
            "input_tokens": fresh,
            "cache_read_input_tokens": says.cached,
            "output_tokens": says.completion_tokens,
        },
    }
