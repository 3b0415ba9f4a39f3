"""A local server that speaks Gemini's, OpenAI's and Anthropic's protocols, for the real SDKs."""

import json
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from evolve.core.conversation import Conversation

KEY = "a-key-that-must-never-be-stored"


@dataclass
class Raw:
    """An answer that is sent as it is."""

    status: int
    body: object
    headers: dict = field(default_factory=dict)


@dataclass
class Stream:
    """Server-sent events. `ending` is "closed" as it should be, "broken", or "silent" for ever."""

    events: list
    ending: str = "closed"
    gap: float = 0  # seconds between events

    def cut(self, ending):
        """Return the stream up to its first text."""
        count = next(at for at, event in enumerate(self.events, 1) if '"H"' in json.dumps(event))
        return Stream(self.events[:count], ending)


def _text_of(message):
    content = message.get("parts") or message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


class LLMServer(ThreadingHTTPServer):
    """`answer` takes a conversation as one prompt, and returns the reply's text, a Stream or a Raw."""

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.requests = []
        self.prompts = []
        self.lock = threading.Lock()
        self.silences = 0
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client that was killed takes no answer."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def settings(self, provider, **more):
        model = "gemini-helium" if provider == "gemini" else "local-model"
        url = f"{self.url}/v1" if provider == "openai" else self.url
        return {"provider": provider, "model": model, "base_url": url, "api_key_env": "TEST_KEY", **more}


def in_turn(*answers):
    remaining = iter(answers)
    return lambda prompt: next(remaining)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(self._refusal() or Raw(200, {}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if refusal := self._refusal():
            return self._send(refusal)
        if "contents" in request:
            messages, wrap = request["contents"], gemini_reply
        elif self.path.endswith("/messages"):
            messages, wrap = request["messages"], anthropic_reply
        elif self.path.endswith("/responses"):
            messages, wrap = request["input"], responses_reply
        else:
            messages, wrap = request["messages"], openai_reply
        prompt = Conversation(tuple(map(_text_of, messages))).as_text()
        # Noted on arrival, or one that waits for the lock could be put down to a later client.
        self.server.requests.append(request)
        self.server.prompts.append(prompt)
        with self.server.lock:
            answer = self.server.answer(prompt)
        if isinstance(answer, Raw):
            return self._send(answer)
        assert request.get("stream") or "streamGenerateContent" in self.path
        return self._stream(wrap(answer) if isinstance(answer, str) else answer)

    def _refusal(self):
        if (key := self.headers.get("x-goog-api-key")) not in (None, KEY):
            details = [{"reason": "API_KEY_INVALID"}]
            return Raw(400, {"error": {"code": 400, "message": "API key not valid.", "details": details}})
        key = key or self.headers.get("x-api-key") or self.headers["Authorization"].removeprefix("Bearer ")
        if key != KEY:
            return Raw(401, {"error": {"message": f"Incorrect API key: {key}"}})
        return None

    def _send(self, answer):
        html = isinstance(answer.body, str)
        body = (answer.body if html else json.dumps(answer.body)).encode()
        self.send_response(answer.status)
        kind = "text/html" if html else "application/json"
        for name, value in {"Content-Type": kind, "Content-Length": len(body), **answer.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def _stream(self, stream):
        self.protocol_version = "HTTP/1.1"
        self.send_response(200)
        headers = {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked", "Connection": "close"}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        for event in stream.events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = f"{name}data: {json.dumps(event)}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            time.sleep(stream.gap)
        if stream.ending == "closed":
            self.wfile.write(b"0\r\n\r\n")
        elif stream.ending == "keep-alives":
            while not self.server.closing.wait(0.01):
                self.wfile.write(b"8\r\n: ping\n\n\r\n")
                self.server.silences += 1
        elif stream.ending == "silent":
            self.server.silences += 1
            self.server.closing.wait()

    def log_message(self, *_):
        pass


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def gemini_reply(text, finish="STOP", **more):
    parts = [{"text": "Let me think.", "thought": True}, *({"text": half} for half in _halves(text))]
    chunks = [{"candidates": [{"content": {"parts": [part]}}]} for part in parts]
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 150, "thoughtsTokenCount": 50}
    return Stream([*chunks, {"candidates": [{"finishReason": finish, **more}], "usageMetadata": usage}])


def openai_reply(text, finish="stop", **usage):
    deltas = [{"reasoning": "Let me think."}, *({"content": half} for half in _halves(text))]
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": finish}]
    usage = {"prompt_tokens": 1000, "completion_tokens": 200, **usage}
    return Stream([*({"choices": [choice]} for choice in choices), {"choices": [], "usage": usage}])


def responses_reply(text):
    deltas = [{"type": "response.output_text.delta", "delta": half} for half in _halves(text)]
    usage = {"input_tokens": 1000, "output_tokens": 200}
    return Stream([*deltas, {"type": "response.completed", "response": {"usage": usage}}])


def anthropic_reply(text, finish="end_turn", **usage):
    deltas = [
        {"type": "thinking_delta", "thinking": "Let me think."},
        *({"type": "text_delta", "text": half} for half in _halves(text)),
    ]
    start = {"content": [], "usage": {"input_tokens": 1000, "output_tokens": 1, **usage}}
    return Stream(
        [
            {"type": "message_start", "message": start},
            *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
            {"type": "message_delta", "delta": {"stop_reason": finish}, "usage": {"output_tokens": 200}},
            {"type": "message_stop"},
        ]
    )


REPLIES = {"gemini": gemini_reply, "openai": openai_reply, "anthropic": anthropic_reply}
