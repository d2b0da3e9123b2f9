"""Requests to an OpenAI server, and what each way of failing means."""

from __future__ import annotations

import base64
import contextlib
import os
import time
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ...extras import require_extra

if TYPE_CHECKING:
    import openai

KEY_VARIABLE = "ULENS_FAST_API_KEY"  # not OPENAI_API_KEY, which is a secret for another host
PAUSES = (0.5, 1, 2, 4, 8, 8)  # seconds before each further try
SILENT_SECONDS = 3600  # a request may wait this long in a busy server's queue
_CONNECT_SECONDS, _LONGEST_PAUSE = 10, 60
_REFUSALS, _PASSING, _ABSENT = (400, 413, 422), (408, 409, 429), (403, 404, 405)

Json = dict[str, Any]


class ServerError(RuntimeError):
    """The server failed, or gave something that an evaluation cannot use."""


class RefusedError(ServerError):
    """The server will not take this request, however often it is sent."""


class AbsentError(ServerError):
    """The server does not offer this path."""


class Address(NamedTuple):
    """A server's URL, which may name one of its models after a #."""

    base: str
    model: str | None
    shown: str  # without any password

    @classmethod
    def of(cls, url: str) -> Address:
        """A bare host stands for its /v1."""
        parts = urllib.parse.urlsplit(url)
        bare = parts._replace(path=parts.path.rstrip("/") or "/v1", fragment="")
        shown = bare._replace(netloc=parts.netloc.rpartition("@")[2], fragment=parts.fragment)
        return cls(bare.geturl(), urllib.parse.unquote(parts.fragment) or None, shown.geturl())


class Connection:
    """Any number of threads may share it.

    A `path` is relative to the server's /v1, and errors call the request `what`.
    """

    def __init__(self, address: Address) -> None:
        require_extra("eval", "openai")
        import openai

        self._base, self.name = address.base, f"The server at {address.shown}"
        headers = {
            "Authorization": _authorization(address),
            "Content-Type": "application/json",
            "User-Agent": "ulens_fast",
        }

        def with_our_headers(request: Any) -> Any:
            """The library makes headers of OPENAI_* variables, which are for another host."""
            kept = {"content": request.read(), "extensions": request.extensions}
            return type(request)(request.method, request.url, headers=headers, **kept)

        self._client = openai.OpenAI(
            base_url=address.base,
            api_key="unused",
            max_retries=0,  # its own retries would repeat a request that timed out
            timeout=openai.Timeout(SILENT_SECONDS, connect=_CONNECT_SECONDS),
            http_client=openai.DefaultHttpxClient(auth=with_our_headers),
        )

    def reply(self, path: str, what: str, body: Mapping[str, Any] | None = None) -> Json:
        """The reply to a POST of `body`, or without one to a GET."""
        with self._explained(what):
            return self._checked(self._send(path, body), what)

    def events(self, path: str, what: str, body: Mapping[str, Any]) -> Iterator[Json]:
        """The events of a streamed reply. Once one has begun, the request is never sent again."""
        import openai

        options = {"stream": True, "stream_cls": openai.Stream[object]}
        with self._explained(what), self._send(path, {**body, "stream": True}, **options) as stream:
            for event in stream:
                yield self._checked(event, what)

    def close(self) -> None:
        """Closes the sockets."""
        self._client.close()

    def _send(self, path: str, body: Mapping[str, Any] | None, **options: Any) -> Any:
        import openai

        url = urllib.parse.urljoin(f"{self._base}/", path)

        def attempt() -> Any:
            if body is None:
                return self._client.get(url, cast_to=object)
            return self._client.post(url, cast_to=object, body=body, **options)

        for pause in PAUSES:
            try:
                return attempt()
            except openai.APIError as error:
                if not _may_pass(error):
                    raise
                time.sleep(max(pause, _pause_asked_for(error)))
        return attempt()

    def _checked(self, reply: object, what: str) -> Json:
        if not isinstance(reply, dict):
            raise ServerError(f"{self.name} failed at {what}: it sent {reply!r:.200}.")
        return reply

    @contextlib.contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        import openai

        try:
            yield
        except openai.APITimeoutError as error:
            raise TimeoutError(f"{self.name} does not answer: {what} timed out.") from error
        except openai.APIConnectionError as error:
            cause = error.__cause__ or error
            raise ConnectionError(f"{self.name} does not answer: {cause}.") from error
        except openai.AuthenticationError:
            raise PermissionError(f"{self.name} wants a key; put it in {KEY_VARIABLE}.") from None
        except (openai.APIError, ValueError) as error:  # the second is for what is not JSON
            kinds = dict.fromkeys(_REFUSALS, RefusedError) | dict.fromkeys(_ABSENT, AbsentError)
            kind = kinds.get(_status_of(error), ServerError)
            raise kind(f"{self.name} failed at {what}: {_message_of(error):.400}") from error


def _authorization(address: Address) -> str:
    parts = urllib.parse.urlsplit(address.base)
    if parts.username or parts.password:
        pair = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
        return f"Basic {base64.b64encode(pair.encode()).decode()}"
    return f"Bearer {os.environ.get(KEY_VARIABLE) or 'none'}"


def _status_of(error: Exception) -> int:
    """An error within a stream has its status as its code. It is 0 if there is none."""
    status = str(getattr(error, "status_code", None) or getattr(error, "code", None))
    return int(status) if status.isdecimal() else 0


def _message_of(error: Exception) -> str:
    body = getattr(error, "body", None)
    return str(body["message"] if isinstance(body, dict) and "message" in body else error)


def _may_pass(error: openai.APIError) -> bool:
    import openai

    if isinstance(error, openai.APIConnectionError):
        return not isinstance(error, openai.APITimeoutError)
    return _status_of(error) in _PASSING or _status_of(error) >= 500


def _pause_asked_for(error: openai.APIError) -> int:
    response = getattr(error, "response", None)
    seconds = "" if response is None else response.headers.get("retry-after", "")
    return min(int(seconds), _LONGEST_PAUSE) if seconds.isdecimal() else 0
