"""Providers that the user supplies: a command, or a Python function."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from evolve.config import LLMSettings
from evolve.core.conversation import Conversation
from evolve.core.errors import UsageError
from evolve.llm.keys import Redactor
from evolve.llm.provider import ProviderError, ReplyBuffer
from evolve.utils import processes
from evolve.utils.plugins import Plugins, blamed_on

_NOT_RUNNABLE = (126, 127)  # the shell's own exit statuses
_PASSED_ON = {"model", "base_url", "temperature", "max_tokens", "thinking"}
_log = logging.getLogger("evolve")


class _LocalProvider:
    """A provider with no server to probe or connection to close."""

    async def probe(self) -> None:
        """Nothing can be learnt without a real call."""

    async def close(self) -> None:
        """Nothing stays open between calls."""


class CommandProvider(_LocalProvider):
    """Runs a command, with the prompt on its standard input and the reply on its standard output."""

    def __init__(self, settings: LLMSettings) -> None:
        self._command = settings.command or ""
        self._timeout = settings.timeout
        self._redact = Redactor(settings)
        self._last_error = ""

    async def stream(self, conversation: Conversation, reply: ReplyBuffer) -> None:
        try:
            done = await processes.run(self._command, self._timeout, conversation.as_text())
        except TimeoutError:
            # An agent that ran this long has spent money, so it is not run again on the same prompt.
            return reply.finish(f"the command was stopped after {self._timeout:g} s")
        if not done.status:
            reply.parts.append(done.stdout)
            return reply.finish()
        # Errors are stored, and an agent's may hold a key that we cannot know. So its words are only shown.
        if (error_line := self._redact.line(done.error_line)) != self._last_error:
            self._last_error = error_line
            _log.warning(f"The llm's command failed with {error_line}")
        if done.status in _NOT_RUNNABLE:
            raise UsageError(f"its command cannot be run (exit status {done.status})")
        raise ProviderError(f"its command failed with exit status {done.status}")


class FunctionProvider(_LocalProvider):
    """Calls a Python function with the prompt, and with those of the LLM's settings that the user set."""

    def __init__(self, settings: LLMSettings, plugins: Plugins) -> None:
        self._reference = settings.provider
        self._timeout = settings.timeout
        self._options = settings.model_dump(include=_PASSED_ON, exclude_none=True)
        self._function = plugins.load(self._reference)
        try:
            inspect.signature(self._function).bind("prompt", **self._options)
        except TypeError as error:
            arguments = ", ".join(["prompt", *self._options])
            raise UsageError(f"the plug-in {self._reference} must take ({arguments}): {error}") from None

    async def stream(self, conversation: Conversation, reply: ReplyBuffer) -> None:
        try:
            answer = await asyncio.wait_for(self._call(conversation.as_text()), self._timeout)
        except UsageError as error:
            raise ProviderError(str(error)) from None
        fields = answer if isinstance(answer, Mapping) else {"text": answer}
        text, tokens = fields.get("text"), [fields.get(f"{kind}_tokens") or 0 for kind in ("input", "output")]
        if not isinstance(text, str) or not all(isinstance(count, int) and count >= 0 for count in tokens):
            raise UsageError(
                f"the plug-in {self._reference} must return text, or a dict of text, input_tokens and "
                f"output_tokens, not {answer!r:.60}"
            )
        reply.parts.append(text)
        reply.input_tokens, reply.output_tokens = tokens
        reply.finish()

    async def _call(self, prompt: str) -> Any:
        call = partial(self._function, prompt, **self._options)
        with blamed_on(self._reference):
            answer = call() if inspect.iscoroutinefunction(self._function) else await _in_thread(call)
            return await answer if inspect.isawaitable(answer) else answer


async def _in_thread(call: Callable[[], Any]) -> Any:
    """Run a call in a daemon thread.

    A pool's threads are joined at exit, so a call that never returns would hold the process.
    """
    future: Future[Any] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:  # noqa: BLE001 - raised again by whoever awaits it
                future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(future)
