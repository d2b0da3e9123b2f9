"""Evaluating the model of a server that has the plugin, through its OpenAI interface."""

from __future__ import annotations

import os
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from ...core.space import Space
from ...core.trace import Trace
from ...extras import require_extra
from ...models.chat import Message
from ...models.loading import default_budget
from ..prompts import formatted
from ..run_folder import Key
from ..settings import Settings
from .engine import Chats, Outcome, seed_of

KEY_VARIABLE = "ULENS_FAST_API_KEY"  # not OPENAI_API_KEY, which is a secret for another host
RETRIES = 6  # with the client's pauses, they outlast some 20 seconds of failures
_ANSWER_SECONDS, _CONNECT_SECONDS = 3600, 10
_NO_TOP_K = 2**30  # the servers disagree on whether 0 or -1 means no limit
_OF_THE_SERVER = ("revision", "dtype", "device", "space", "block", "reference", "think_end")
_RESUME = "What was answered is kept, and the same command resumes."


def is_url(model: Any) -> bool:
    """Whether this names a server."""
    return isinstance(model, str) and model.lower().startswith(("http://", "https://"))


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


class ServerEngine:
    """An `Engine` that asks `batch_size` questions at once. The server fills in the rest."""

    def __init__(self, address: Address, settings: Settings, chats: Chats) -> None:
        defaults = Settings()
        if taken := [n for n in _OF_THE_SERVER if getattr(settings, n) != getattr(defaults, n)]:
            raise ValueError(f"The server decides {' and '.join(taken)}; set that where it starts.")
        settings.require_varied_seeds(settings.temperature)
        require_extra("eval", "openai")
        import openai

        self._shown, self._settings = address.shown, settings
        self._prompts = {name: self._prompt(chat) for name, chat in chats.items()}
        self._client = openai.OpenAI(
            base_url=address.base,
            api_key=os.environ.get(KEY_VARIABLE) or "none",
            max_retries=RETRIES,
            timeout=openai.Timeout(_ANSWER_SECONDS, connect=_CONNECT_SECONDS),
        )
        self._model = self._chosen_model(address.model)
        ulens, _ = self._ask(next(iter(chats)), {"max_tokens": 1}, ulens_space=True)
        self.space, self._served = Space.from_dict(ulens["space"]), ulens["model"]
        self._budget = settings.max_new_tokens or default_budget(bool(self._served["marker"]))
        self.identity = {**self._served, "model": self._model, "budget": self._budget}
        self.identity["extra_body"] = settings.extra_body

    def answer(self, keys: Sequence[Key], on_tokens: Callable[[int], object]) -> Iterator[Outcome]:
        """See `Engine`. After a failure no more is asked, but what is under way is yielded."""
        failures: list[Exception] = []

        def attempt(key: Key) -> Outcome | None:
            try:
                return None if failures or left.is_set() else self._outcome(key)
            except Exception as error:
                failures.append(error)
                return None

        # Its threads are daemons, so that an interrupt need not wait for long answers.
        pool, left = ThreadPool(min(self._settings.batch_size, len(keys))), threading.Event()
        try:
            for outcome in filter(None, pool.imap_unordered(attempt, keys)):
                on_tokens(len(outcome.trace))
                yield outcome
        finally:
            left.set()
            pool.close()
        if failures:
            kind = ConnectionError if isinstance(failures[0], OSError) else RuntimeError
            raise kind(f"{failures[0]} {_RESUME}") from failures[0]

    def close(self) -> None:
        """Closes the connections."""
        self._client.close()

    def _prompt(self, chat: Sequence[Message]) -> dict[str, Any]:
        if (form := self._settings.prompt_format) is None:
            return {"messages": list(chat)}
        return {"prompt": formatted(form, chat)}

    def _chosen_model(self, wanted: str | None) -> str:
        listed = self._call(self._client.models.list, "its list of models")
        names = [str(model.id) for model in getattr(listed, "data", None) or ()]
        if wanted in names or (wanted is None and len(names) == 1):
            return wanted or names[0]
        raise ValueError(
            f"The server at {self._shown} has the models {names!r:.300}. Put one after a # in its "
            "URL, which should otherwise end in /v1."
        )

    def _outcome(self, key: Key) -> Outcome:
        settings, start = self._settings, time.monotonic()
        sampling = {"temperature": settings.temperature, "top_p": settings.top_p}
        options = {name: value for name, value in sampling.items() if value is not None}
        options |= {"max_tokens": self._budget, "seed": seed_of(key)}
        ulens, response = self._ask(key[0], options)
        if changed := [
            name for name, was in self._served.items() if ulens["model"].get(name) != was
        ]:
            raise RuntimeError(
                f"The model at {self._shown} changed during the run: it has other "
                f"{' and '.join(changed)!r:.100}. Serve the first one again."
            )
        trace = Trace.from_dict(ulens["trace"])
        # What the server broke off is to be asked again, unless the answer itself was the cause.
        own_fault = response.choices[0].finish_reason in ("repetition", "content_filter")
        if trace.finish_reason == "aborted" and not own_fault:
            raise RuntimeError(f"The server at {self._shown} broke off question {key[0]!r}.")
        seconds = (time.monotonic() - start) / settings.batch_size
        return Outcome(key, trace, ulens["response"], None, response.usage.prompt_tokens, seconds)

    def _ask(self, name: str, options: Mapping[str, Any], **ours: bool) -> tuple[Any, Any]:
        """The answer's `ulens` object, and the whole response."""
        settings, prompt = self._settings, self._prompts[name]
        ours["ulens_trace"] = True
        body = dict(settings.extra_body)
        for field in ("vllm_xargs", "custom_params"):  # each server ignores the other's
            body[field] = {**body.get(field, {}), **ours}
        if settings.top_k is not None:
            body["top_k"] = settings.top_k or _NO_TOP_K
        if settings.chat_template_kwargs:
            body["chat_template_kwargs"] = settings.chat_template_kwargs
        api: Any = (
            self._client.chat.completions if "messages" in prompt else self._client.completions
        )
        asked = {"model": self._model, **prompt, **options, "extra_body": body}
        response = self._call(lambda: api.create(**asked), f"question {name!r}")
        [choice, *_] = getattr(response, "choices", None) or [None]
        if (ulens := getattr(choice, "ulens", {})) is None:
            raise RuntimeError(
                f"The server at {self._shown} could not score question {name!r}; see its log."
            )
        if not (isinstance(ulens, dict) and ulens.keys() >= {"trace", "model", "response"}):
            raise RuntimeError(
                f"The server at {self._shown} gives no trace, so it does not run the plugin of "
                "this release of ulens_fast. docs/serving.md says how to start it."
            )
        if ulens["response"] is None:
            raise RuntimeError(f"The server at {self._shown} has no tokenizer, and so no text.")
        return ulens, response

    def _call(self, request: Callable[[], Any], what: str) -> Any:
        import openai

        try:
            return request()
        except openai.APIConnectionError as error:
            raise ConnectionError(
                f"The server at {self._shown} does not answer: {error.__cause__ or error}."
            ) from None
        except openai.AuthenticationError:
            raise PermissionError(
                f"The server at {self._shown} wants a key; put it in {KEY_VARIABLE}."
            ) from None
        except (openai.APIError, AttributeError, ValueError) as error:  # or a reply of another form
            raise RuntimeError(
                f"The server at {self._shown} failed at {what}: {str(error)[:400]}"
            ) from None
