"""llama-cpp-python's OpenAI server, with the lens on its model."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence

from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response

from ...core.choices import FilledResponse
from ...core.settings import Settings, ours_in, requested
from ...models.patch import Method
from ..parts import Part, Proceed, require_parts
from .lens import SERVING, LlamaLens, Request
from .loading import library
from .model import TracedLlama

PARTS = {
    "load": Part("llama_cpp.server.model:LlamaProxy.__init__", ("self", "models")),
    "stream": Part("llama_cpp.server.app:get_event_publisher", ("llama_call",)),
    "route": Part("llama_cpp.server.errors:RouteErrorHandler.get_route_handler", ("self",)),
}


def serve(settings: Settings | None, arguments: Sequence[str]) -> None:
    """Runs `python -m llama_cpp.server` with these arguments, in this process.

    `settings` may be None if they ask for --help.
    """
    require_parts(PARTS.values(), f"llama-cpp-python {library().__version__}")
    from llama_cpp.server import __main__, errors, model
    from llama_cpp.server.settings import ServerSettings

    def load(proceed: Proceed, proxy: model.LlamaProxy, models: Sequence[object]) -> None:
        if len(models) != 1:
            raise ValueError(f"A space is for one model, and the server is given {len(models)}.")
        assert settings is not None
        proceed()
        LlamaLens(traced := TracedLlama(proxy(), settings), lambda trace: None)
        print(traced.reporter.description(), file=sys.stderr)

    def stream(proceed: Proceed, method: Method) -> object:
        """A stream's method is taken from the class, which would pass the lens by."""
        return proceed(llama_call=lambda llm, **kwargs: getattr(llm, method.__name__)(**kwargs))

    def route(proceed: Method, handler: errors.RouteErrorHandler) -> object:
        if settings is None or not handler.path.endswith("/completions"):
            return proceed()
        return _with_lens(proceed(), settings.allow_traces)

    PARTS["load"].wrap(load)
    PARTS["stream"].wrap(stream)
    PARTS["route"].wrap(route)

    # By its own default, the server cuts a stream short as soon as another request comes.
    ServerSettings.model_fields["interrupt_requests"].default = False
    ServerSettings.model_rebuild(force=True)

    sys.argv[1:] = arguments
    __main__.main()


def _with_lens(handle: Method, allow_traces: bool) -> Method:
    """The server's own types drop what they do not know, from a request and from its response."""

    async def handler(incoming: HttpRequest) -> Response:
        try:
            options = _options_of(await incoming.json(), allow_traces)
        except ValueError as error:
            fault = {"message": str(error), "type": "invalid_request_error"}
            return JSONResponse({"error": fault}, 400)
        SERVING.set(request := Request(options))  # for this task, which goes on to send any stream
        response = await handle(incoming)
        if response.media_type == "application/json":
            return FilledResponse(response, {0: request.result})
        return response

    return handler


def _options_of(body: object, allow_traces: bool) -> Mapping[str, object]:
    if not isinstance(body, dict):
        return {}
    options = requested(ours_in(body), allow_traces)
    if options.get("trace") and body.get("chat_template_kwargs"):  # or eval would lose them unseen
        raise ValueError("This server takes --chat_template_kwargs only where it starts.")
    return options
