"""Evaluating the model of a server that has the plugin, through its OpenAI interface."""

from __future__ import annotations

import base64
import contextlib
import functools
import os
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..core.space import Space
from ..core.trace import Trace
from ..extras import require_extra
from ..models.loading import default_budget
from .engines import Chats, Engine, OnTokens, Outcome, Refusal, seed_of
from .questions import formatted, request_fields
from .run_folder import Key
from .settings import Settings

if TYPE_CHECKING:
    import openai

KEY_VARIABLE = "ULENS_FAST_API_KEY"  # not OPENAI_API_KEY, which is a secret for another host
PAUSES = (0.5, 1, 2, 4, 8, 8)  # seconds before each further try
SILENT_SECONDS = 3600  # a request may wait this long in a busy server's queue
_CONNECT_SECONDS, _LONGEST_PAUSE = 10, 60
_REFUSALS, _PASSING, _ABSENT = (400, 413, 422), (408, 409, 429), (403, 404, 405)
_NO_TOP_K = 2**30  # the servers disagree on whether 0 or -1 means no limit
_OF_THE_SERVER = (
    "revision",
    "dtype",
    "device",
    "space",
    "block",
    "reference",
    "grounding",
    "think_end",
)
_RESUME = "What was answered is kept, and the same command resumes."
_MOST_PROBES = 3  # a server that refuses this many of the shortest questions is at fault itself
_BUDGETS = ("max_completion_tokens", "max_tokens")
_TOKENIZERS = ("tokenize", "../tokenize")  # SGLang's and vLLM's

Json = dict[str, Any]
_Sent = TypeVar("_Sent")


class ServerError(RuntimeError):
    """The server failed, or gave something that an evaluation cannot use."""


class _RefusedError(ServerError):
    """The server will not take this request, however often it is sent."""


class _AbsentError(ServerError):
    """The server does not offer this path."""


class _BrokenStreamError(ServerError):
    """A streamed answer did not reach its end."""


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

    def reply(self, path: str, what: str, body: Mapping[str, object] | None = None) -> Json:
        """The reply to a POST of `body`, or without one to a GET."""
        with self._explained(what):
            if body is None:
                return self._checked(self._send(self._client.get, path), what)
            return self._checked(self._send(self._client.post, path, body=body), what)

    def events(self, path: str, what: str, body: Mapping[str, object]) -> Iterator[Json]:
        """The events of a streamed reply. Once one has begun, the request is never sent again."""
        import openai

        post = functools.partial(self._client.post, stream=True, stream_cls=openai.Stream[object])
        with self._explained(what), self._send(post, path, body={**body, "stream": True}) as stream:
            for event in stream:
                yield self._checked(event, what)

    def close(self) -> None:
        """Closes the sockets."""
        self._client.close()

    def _send(self, method: Callable[..., _Sent], path: str, **options: object) -> _Sent:
        import openai

        url = urllib.parse.urljoin(f"{self._base}/", path)
        attempt = functools.partial(method, url, cast_to=object, **options)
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
            kinds = dict.fromkeys(_REFUSALS, _RefusedError) | dict.fromkeys(_ABSENT, _AbsentError)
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


def is_url(model: object) -> bool:
    """Whether this names a server."""
    return isinstance(model, str) and model.lower().startswith(("http://", "https://"))


class _Reply(NamedTuple):
    ulens: Json
    finish_reason: str | None  # in the server's words
    prompt_tokens: int | None


class ServerEngine(Engine):
    """An `Engine` that asks `batch_size` questions at once. The server fills in the rest.

    A probe is a request for one token of an answer. It shows whether the server takes a question.
    """

    def __init__(self, address: Address, settings: Settings, chats: Chats) -> None:
        defaults = Settings()
        if taken := [n for n in _OF_THE_SERVER if getattr(settings, n) != getattr(defaults, n)]:
            raise ValueError(f"The server decides {' and '.join(taken)}; set that where it starts.")
        settings.require_varied_seeds(settings.temperature)
        self._shown, self._settings, self._chats = address.shown, settings, chats
        self._texts: dict[str, str] = {}
        if (form := settings.prompt_format) is not None:
            self._texts = {name: formatted(form, chat) for name, chat in chats.items()}
        self._path = "completions" if self._texts else "chat/completions"
        self._server = Connection(address)
        self._model, self._context = self._chosen_model(address.model)
        shortest = sorted(chats, key=lambda name: len(str(chats[name])))[:_MOST_PROBES]
        self._tokenizer = self._find_tokenizer(self._texts[shortest[0]]) if self._texts else None
        self._control, probe = self._first_taken(shortest)
        self.space, self._served = Space.from_dict(probe.ulens["space"]), probe.ulens["model"]
        # A budget in `extra_body` goes first, as it would at the server, and is clipped like any.
        given = [*map(settings.extra_body.get, _BUDGETS), settings.max_new_tokens]
        self._budget = int(next(filter(None, given), default_budget(bool(self._served["marker"]))))
        self.identity = {**self._served, "model": self._model, "budget": self._budget}
        self.identity["extra_body"] = settings.extra_body
        # Another chat template shows in the length of the same question's prompt.
        self.identity["templated_prompt_tokens"] = probe.prompt_tokens

    def answer(self, keys: Sequence[Key], on_tokens: OnTokens) -> Iterator[Outcome | Refusal]:
        """See `Engine`. After a failure no more is asked, but what is under way is yielded."""
        failures: list[Exception] = []

        def attempt(key: Key) -> Outcome | Refusal | None:
            try:
                return None if failures or left.is_set() else self._outcome(key)
            except Exception as error:
                failures.append(error)
                return None

        # Its threads are daemons, so that an interrupt need not wait for long answers.
        pool, left = ThreadPool(min(self._settings.batch_size, len(keys))), threading.Event()
        try:
            for outcome in filter(None, pool.imap_unordered(attempt, keys)):
                if isinstance(outcome, Outcome):
                    on_tokens(len(outcome.trace))
                yield outcome
        finally:
            left.set()
            pool.close()
        if not failures:
            return
        if not isinstance(first := failures[0], OSError | ServerError):
            raise first
        kind = ConnectionError if isinstance(first, OSError) else ServerError
        raise kind(f"{first} {_RESUME}") from first

    def close(self) -> None:
        """Closes the connections."""
        self._server.close()

    def _chosen_model(self, wanted: str | None) -> tuple[str, int | None]:
        """Its name, and how many tokens it takes if the server says."""
        listed = _objects(self._server.reply("models", "its list of models").get("data"))
        contexts = {str(model.get("id")): model.get("max_model_len") for model in listed}
        if wanted is None and len(contexts) == 1:
            [wanted] = contexts
        if wanted is None or wanted not in contexts:
            raise ValueError(
                f"{self._server.name} has the models {[*contexts]!r:.300}. Put one after a # in "
                "its URL, which should otherwise end in /v1."
            )
        return wanted, contexts[wanted]

    def _find_tokenizer(self, text: str) -> str | None:
        """The path that gives a text's ids, or None if the prompts must go as text."""
        for path in _TOKENIZERS:
            with contextlib.suppress(_AbsentError, PermissionError):
                self._tokens(path, text)
                return path
        # llama-cpp-python takes no ids, and always adds the opening token that its model has.
        with contextlib.suppress(_AbsentError, PermissionError):
            opening = self._tokens("../extras/tokenize", "")
            ids = self._tokens("../extras/tokenize", text)
            if opening and ids[:2] == [opening[0], opening[0]]:
                raise ValueError(
                    f"{self._server.name} adds the model's opening token to every prompt, so take "
                    f"it off the start of --prompt-format, {self._settings.prompt_format!r:.60}."
                )
        return None

    def _tokens(self, path: str, text: str) -> list[int]:
        field = "prompt" if path in _TOKENIZERS else "input"
        body = {"model": self._model, field: text, "add_special_tokens": False}
        reply = self._server.reply(path, "tokenizing a prompt", body)
        if not isinstance(tokens := reply.get("tokens"), list):
            raise ServerError(f"{self._server.name} gives no tokens, but {reply!r:.200}.")
        return tokens

    def _first_taken(self, names: Sequence[str]) -> tuple[str, _Reply]:
        """The first of these questions that the server takes, with its probe and the space."""
        *others, last = names
        for name in others:
            with contextlib.suppress(_RefusedError):
                return name, self._probe(name, ulens_space=True)
        return last, self._probe(last, ulens_space=True)

    def _outcome(self, key: Key) -> Outcome | Refusal:
        try:
            return self._answered(key, self._budget)
        except (_RefusedError, _BrokenStreamError) as error:
            failure = error  # llama-cpp-python refuses a streamed request by breaking it off
        try:
            prompt_tokens = self._probe(key[0]).prompt_tokens
        except _RefusedError as refusal:
            self._probe(self._control)  # a fault that hits every question raises here
            return Refusal(key, str(refusal))
        if isinstance(failure, _RefusedError):
            room = self._budget
            if self._context and prompt_tokens:
                room = min(room, self._context - prompt_tokens)
            for budget in falling_budgets(room):
                with contextlib.suppress(_RefusedError):
                    return self._answered(key, budget)
        raise failure

    def _answered(self, key: Key, budget: int) -> Outcome:
        start, name = time.monotonic(), key[0]
        body = {"seed": seed_of(key), **self._body(name), "max_tokens": budget}
        body["stream_options"] = {"include_usage": True}
        broke_off = f"{self._server.name} broke off question {name!r}."
        choice, usage = None, None
        try:
            for event in self._server.events(self._path, f"question {name!r}", body):
                ended = [one for one in _objects(event.get("choices")) if one.get("finish_reason")]
                choice = ended[0] if ended else choice
                usage = event.get("usage") or usage
        except ConnectionError as error:
            raise _BrokenStreamError(str(error)) from error
        if choice is None:
            raise _BrokenStreamError(broke_off)
        ulens, reason, prompt_tokens = self._reply(name, choice, usage)
        now = ulens["model"]
        if changed := [field for field, was in self._served.items() if now.get(field) != was]:
            raise ServerError(
                f"The model at {self._shown} changed during the run: it has other "
                f"{' and '.join(changed)!r:.100}. Serve the first one again."
            )
        trace = Trace.from_dict(ulens["trace"])
        # What the server broke off is to be asked again, unless the answer itself was the cause.
        if trace.finish_reason == "aborted" and reason not in ("repetition", "content_filter"):
            raise ServerError(broke_off)
        seconds = (time.monotonic() - start) / self._settings.batch_size
        return Outcome(key, trace, ulens["response"], None, prompt_tokens, seconds)

    def _probe(self, name: str, **ours: bool) -> _Reply:
        """It is not streamed, since only then does every server say why it refuses."""
        body = self._body(name, **ours) | {"max_tokens": 1}
        reply = self._server.reply(self._path, f"question {name!r}", body)
        choice = next(iter(_objects(reply.get("choices"))), {})
        return self._reply(name, choice, reply.get("usage"))

    def _body(self, name: str, **ours: bool) -> Json:
        settings = self._settings
        sampling = {"temperature": settings.temperature, "top_p": settings.top_p}
        body: Json = {field: value for field, value in sampling.items() if value is not None}
        body |= {"model": self._model, **self._prompt(name)}
        body |= {field: v for field, v in settings.extra_body.items() if field not in _BUDGETS}
        body |= {**ours, "ulens_trace": True}
        if settings.top_k is not None:
            body["top_k"] = settings.top_k or _NO_TOP_K
        return body

    def _prompt(self, name: str) -> Json:
        if not self._texts:
            return request_fields(self._chats[name], self._settings.chat_template_kwargs)
        if self._tokenizer is None:  # as for vLLM behind a proxy that passes only /v1
            return {"prompt": self._texts[name], "add_special_tokens": False}
        return {"prompt": self._tokens(self._tokenizer, self._texts[name])}

    def _reply(self, name: str, choice: Json, usage: Json | None) -> _Reply:
        server = self._server.name
        if (ulens := choice.get("ulens", {})) is None:
            raise ServerError(f"{server} could not score question {name!r}; see its log.")
        if not (isinstance(ulens, dict) and ulens.keys() >= {"trace", "model", "response"}):
            raise ServerError(
                f"{server} gives no trace, so it does not run the plugin of this release of "
                "ulens_fast. docs/serving.md says how to start it."
            )
        if ulens["response"] is None:
            raise ServerError(f"{server} has no tokenizer, and so no text.")
        # llama-cpp-python's streams have no usage.
        return _Reply(ulens, choice.get("finish_reason"), (usage or ulens).get("prompt_tokens"))


def falling_budgets(room: int) -> Iterator[int]:
    """Counts from `room` down to 1, in steps that double, and never by more than half.

    A server may keep back a few tokens of the context that it lists, or list none.
    """
    budget, step = room, 1
    while budget > 1:
        yield budget
        budget, step = max(room - step, budget // 2), 2 * step
    yield 1


def _objects(listed: object) -> list[Json]:
    """The JSON objects in what should be a list of them."""
    return [item for item in listed if isinstance(item, dict)] if isinstance(listed, list) else []
