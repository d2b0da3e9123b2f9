"""Putting each `ulens` object on its choice, in a response of OpenAI's or Anthropic's form."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Iterable, Mapping
from typing import Any

# Every server has it. It is several times faster than `json` at writing floats.
from pydantic_core import from_json, to_json
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from .reporter import add_copies, as_empty

Results = dict[int, Any]  # the `ulens` objects, by the index of the choice

_FRAME = "data: "
_LAST_EVENTS = (
    "event: message_delta\n",
    "event: response.completed\n",
    "event: response.incomplete\n",
)
_SHOWN_BLOCK = re.compile(r'"type": ?"(text_delta|tool_use)"')
# A quote within a JSON string is escaped, so no text of the model's can pass for one of these keys.
_SHOWS_SOMETHING = re.compile(
    r'"(?:content|text)": ?"(?: |\\[nrt])*(?!\\[nrt])[^ "]|"(?:tool_calls|function_call)": ?\[?\{'
)


def shows_something(choice: Mapping[str, Any]) -> bool:
    """Whether a choice, or a piece of one, gives the client any text or a call of a tool."""
    message = choice.get("message") or choice.get("delta") or {}
    text = choice.get("text") or message.get("content") or ""
    return bool(text.strip() or message.get("tool_calls") or message.get("function_call"))


def for_client(ulens: dict[str, Any] | None, shown: bool) -> dict[str, Any] | None:
    """A server's parser may take a whole answer for thinking, and leave its client nothing."""
    return ulens if shown or ulens is None else as_empty(ulens)


class Reply:
    """Fills one HTTP response, whole or streamed, on its way out of an ASGI application.

    Attributes:
        results: Gains each choice's object before the bytes that end it are sent.
        silent: The choices of a stream that have shown nothing yet, among those that may never.
    """

    def __init__(self, send: Send, results: Results) -> None:
        self.results = results
        self.silent: set[int] = set()
        self._send, self._streams = send, False
        self._start: Message | None = None  # of a whole body, which is held back until that ends
        self._body = b""

    def send(self, message: Message) -> Awaitable[None]:
        """Takes the place of ASGI's own. It is no coroutine, which each token would pay for."""
        if not self._streams:
            return self._send_other(message)
        if self.silent or self.results:
            *frames, rest = message.get("body", b"").decode().split("\n\n")
            filled = [self._filled(frame + "\n\n") for frame in frames]
            message = {**message, "body": "".join([*filled, rest]).encode()}
        return self._send(message)

    async def _send_other(self, message: Message) -> None:
        if message["type"] == "http.response.start" and message["status"] == 200:
            kind = dict(message["headers"]).get(b"content-type", b"")
            self._streams = kind.startswith(b"text/event-stream")
            if kind.startswith(b"application/json") and self.results:
                self._start = message
                return
        if self._start is None:
            return await self._send(message)
        self._body += message.get("body", b"")
        if not message.get("more_body"):
            body = to_json(_filled_body(from_json(self._body), self.results))
            headers = [pair for pair in self._start["headers"] if pair[0] != b"content-length"]
            headers.append((b"content-length", str(len(body)).encode()))
            await self._send({**self._start, "headers": headers})
            await self._send({**message, "body": body})

    def _filled(self, frame: str) -> str:
        if self.silent:
            self.silent -= _shown_in(frame)
        if not frame.startswith(_LAST_EVENTS):
            return self._filled_chunk(frame) if self.results else frame
        name, _, data = frame.partition(_FRAME)
        event = from_json(data)
        if "response" in event:
            _filled_body(event["response"], self.results)
        else:
            event["ulens"] = for_client(self.results.get(0), not self.silent)
        return f"{name}{_FRAME}{to_json(event).decode()}\n\n"

    def _filled_chunk(self, frame: str) -> str:
        chunk = _chunk_of(frame)
        ended = [choice for choice in chunk.get("choices", ()) if choice.get("finish_reason")]
        for choice in ended:
            index = choice["index"]
            choice["ulens"] = for_client(self.results.pop(index, None), index not in self.silent)
            add_copies(choice)
        return f"{_FRAME}{to_json(chunk).decode()}\n\n" if ended else frame


class FilledResponse(Response):
    """A route's own response, which is sent through a `Reply`."""

    def __init__(self, response: Response, results: Results, silent: Iterable[int] = ()) -> None:
        super().__init__()
        self._response, self._results, self._silent = response, results, silent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends it."""
        reply = Reply(send, self._results)
        reply.silent.update(self._silent)
        await self._response(scope, receive, reply.send)


async def peek_body(receive: Receive) -> tuple[Mapping[str, object], Receive]:
    """A request's JSON object, which is empty if it has none, and a `receive` that starts anew."""
    messages = [await receive()]
    while messages[-1].get("more_body"):
        messages.append(await receive())
    try:  # as Starlette does, which takes a byte-order mark and lone surrogates
        body = json.loads(b"".join(message.get("body", b"") for message in messages))
    except (ValueError, RecursionError):  # which the server will report in its own way
        body = None

    async def again() -> Message:
        return messages.pop(0) if messages else await receive()

    return body if isinstance(body, dict) else {}, again


def _filled_body(body: dict[str, Any], results: Results) -> dict[str, Any]:
    """Takes a completion, a chat, an Anthropic message, or a response that may not have ended."""
    for choice in body.get("choices", ()):
        choice["ulens"] = for_client(results.get(choice["index"]), shows_something(choice))
    if body.get("type") == "message":
        shown = any(part["type"] == "tool_use" or shows_something(part) for part in body["content"])
        body["ulens"] = for_client(results.get(0), shown)
    elif body.get("status") in ("completed", "incomplete"):
        shown = any(item["type"] != "reasoning" for item in body["output"])
        body["ulens"] = for_client(results.get(0), shown)
    return body


def _shown_in(frame: str) -> set[int]:
    """The choices to which a server-sent event gives any text or a call of a tool."""
    if frame.startswith("event: "):  # Anthropic's, which has one choice
        return {0} if _SHOWN_BLOCK.search(frame) else set()
    if not _SHOWS_SOMETHING.search(frame):
        return set()
    pieces = _chunk_of(frame).get("choices", ())
    return {piece["index"] for piece in pieces if shows_something(piece)}


def _chunk_of(frame: str) -> Any:
    return from_json(frame.removeprefix(_FRAME)) if frame.startswith(_FRAME + "{") else {}
