"""A local server that speaks Gemini's, OpenAI's and Anthropic's protocols, for the real SDKs."""

import json
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "a-key-that-must-never-be-stored"


@dataclass
class Raw:
    """An answer that is sent as it is."""

    status: int
    body: object
    headers: dict = field(default_factory=dict)


class LLMServer(ThreadingHTTPServer):
    """`answer` takes a prompt, and returns the reply's text or a Raw."""

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.requests = []
        self.prompts = []
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client that was killed takes no answer."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def settings(self, provider, **more):
        model = "gemini-4-hydrogen" if provider == "gemini" else "local-model"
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
            prompt, wrap = request["contents"][0]["parts"][0]["text"], gemini_reply
        elif self.path.endswith("/messages"):
            prompt, wrap = (
                "".join(block["text"] for block in request["messages"][0]["content"]),
                anthropic_reply,
            )
        else:
            prompt, wrap = request["messages"][0]["content"], openai_reply
        # Noted on arrival, or one that waits for the lock could be put down to a later client.
        self.server.requests.append(request)
        self.server.prompts.append(prompt)
        with self.server.lock:
            answer = self.server.answer(prompt)
        return self._send(answer if isinstance(answer, Raw) else wrap(answer))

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

    def log_message(self, *_):
        pass


def gemini_reply(text, finish="STOP"):
    parts = [{"text": "Let me think.", "thought": True}, {"text": text}]
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 150, "thoughtsTokenCount": 50}
    return Raw(
        200, {"candidates": [{"content": {"parts": parts}, "finishReason": finish}], "usageMetadata": usage}
    )


def openai_reply(text, finish="stop"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish}
    return Raw(200, {"choices": [choice], "usage": {"prompt_tokens": 1000, "completion_tokens": 200}})


def anthropic_reply(text, finish="end_turn", **usage):
    content = [{"type": "thinking", "thinking": "Let me think."}, {"type": "text", "text": text}]
    usage = {"input_tokens": 1000, "output_tokens": 200, **usage}
    return Raw(200, {"content": content, "stop_reason": finish, "usage": usage})
