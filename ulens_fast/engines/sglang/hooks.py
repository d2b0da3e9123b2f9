"""The entry point, and the methods of SGLang that it wraps. Check each if `SUPPORTED` changes."""

from __future__ import annotations

from typing import Any

from packaging.specifiers import SpecifierSet

from ...core.choices import Results, fill_body, fill_stream
from ...core.settings import VARIABLE, Settings
from ...fitting.stored import groundings_of
from ...models.patch import Method, wrap_class
from . import arguments
from .front_end import KEY, FrontEnd, is_one_stream, require_options, watch
from .worker import Steps

SUPPORTED = SpecifierSet("==1.0.*", prereleases=False)


def register() -> None:
    """SGLang calls it in each of its processes. It would only log an Exception, and serve on."""
    import sglang

    try:
        if (settings := Settings.from_environment(groundings_of)) is None:
            return
        if sglang.__version__ not in SUPPORTED:
            raise RuntimeError(f"It serves with sglang{SUPPORTED}, not {sglang.__version__}.")
        _wrap_arguments(settings)
        _wrap_scheduler(settings)
        _wrap_front_end(settings)
        _wrap_endpoints()
    except Exception as error:
        raise SystemExit(f"ulens_fast cannot start with this {VARIABLE}: {error}") from error


def _wrap_arguments(settings: Settings) -> None:
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
    from sglang.srt.server_args import ServerArgs

    @wrap_class(ServerArgs, "resolve_once")
    def resolve(original: Method, self: Any) -> None:
        if not getattr(self, "_resolution_finished", False):
            arguments.arrange(self, settings)
            original(self)
            arguments.require_whole_states(resolving_view(self))
            arguments.require_servable(model_config_of(self), settings)


def _wrap_scheduler(settings: Settings) -> None:
    from sglang.srt.managers.tp_worker import TpModelWorker
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.sampling import sampling_pipeline

    @wrap_class(ModelRunner, "init_attention_backends")
    def start(original: Method, self: Any) -> None:
        original(self)  # which has told the model its layers; no graph has been captured yet
        arguments.require_captured(self.model, settings.blocks)
        if not hasattr(self, "ulens_steps"):
            self.ulens_steps = Steps(self, sampling_pipeline, settings)
            send_rows(self.ulens_steps)

    @wrap_class(TpModelWorker, "forward_batch_generation")
    def forward(original: Method, self: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        steps = self.model_runner.ulens_steps
        steps.requests = () if batch is None else list(batch.reqs)
        try:
            return original(self, batch, *args, **kwargs)
        finally:
            steps.requests = ()


def send_rows(steps: Steps) -> None:
    """An ended answer's rows ride on its last message."""
    from sglang.srt.managers.scheduler_components.output_streamer import (
        _GenerationStreamAccumulator,
    )

    @wrap_class(_GenerationStreamAccumulator, "to_payload")
    def message(original: Method, self: Any, **options: Any) -> Any:
        if any(self.finished_reasons):
            self.customized_info[KEY] = steps.ended(self.output_reqs, self.finished_reasons)
        return original(self, **options)


def _wrap_front_end(settings: Settings) -> None:
    from sglang.srt.managers.io_struct import GenerateReqInput, unwrap_from_pickle
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    @wrap_class(TokenizerManager, "__init__")
    def start(original: Method, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.ulens = FrontEnd(settings, self)

    @wrap_class(TokenizerManager, "set_startup_time")
    def started(original: Method, self: Any, *args: Any) -> None:
        original(self, *args)
        self.ulens.start()

    @wrap_class(TokenizerManager, "update_weights_from_disk")
    async def reload(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
        self.ulens.note_update()  # for the answers that end in the meantime
        try:
            return await original(self, *args, **kwargs)
        finally:
            self.ulens.note_reload()

    def update(original: Method, self: Any, *args: Any, **kwargs: Any) -> Any:
        self.ulens.note_update()
        return original(self, *args, **kwargs)

    for source in ("distributed", "tensor", "ipc"):
        wrap_class(TokenizerManager, f"update_weights_from_{source}")(update)
    wrap_class(TokenizerManager, "plugin_weight_update")(update)

    @wrap_class(TokenizerManager, "generate_request")
    def generate(original: Method, self: Any, obj: Any, request: Any = None) -> Any:
        outputs, results = original(self, obj, request), getattr(request, "scope", {}).get(KEY)
        if not isinstance(obj, GenerateReqInput):
            return outputs
        if results is not None and is_one_stream(obj):
            obj.ulens_results = results  # `watch` would cost a generator's turn for each token
            return outputs
        return watch(outputs, {} if results is None else results)

    @wrap_class(TokenizerManager, "_handle_abort_req")
    def abort(original: Method, self: Any, message: Any) -> Any:
        if state := self.rid_to_state.get(message.rid):  # the one other way in which an answer ends
            getattr(state.obj, "ulens_results", {})[0] = None
        return original(self, message)

    @wrap_class(TokenizerManager, "_handle_batch_output")
    def receive(original: Method, self: Any, message: Any) -> Any:
        sent = unwrap_from_pickle(getattr(message, "customized_info", None))
        if sent and KEY in sent:
            self.ulens.score(message, sent.pop(KEY))
            message.customized_info = sent or None
        return original(self, message)

    @wrap_class(GenerateReqInput, "normalize_batch_and_arguments")
    def check(original: Method, self: Any) -> None:
        require_options(self, settings.allow_traces)
        original(self)


def _wrap_endpoints() -> None:
    from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
    from sglang.srt.entrypoints.openai.serving_completions import OpenAIServingCompletion
    from sglang.srt.utils.json_response import model_json_response

    async def handle(original: Method, self: Any, request: Any, incoming: Any) -> Any:
        if incoming is None or getattr(self, "_doc_splitter", None):  # which joins several answers
            return await original(self, request, incoming)
        results: Results = {}
        incoming.scope[KEY] = results
        response = model_json_response(await original(self, request, incoming))
        if hasattr(response, "body_iterator"):
            parsed = (request.n or 1) if isinstance(self, OpenAIServingChat) else 0
            response.body_iterator = fill_stream(response.body_iterator, results, parsed)
        else:
            fill_body(response, results)
        return response

    for endpoint in (OpenAIServingChat, OpenAIServingCompletion):
        wrap_class(endpoint, "handle_request")(handle)
