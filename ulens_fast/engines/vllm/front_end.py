"""In the front end: from a finished answer's rows to its `ulens` object, and to the response."""

from __future__ import annotations

import array
import contextlib
import contextvars
import functools
import pickle
import pkgutil
import struct
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from starlette.responses import JSONResponse
from vllm import SamplingParams, envs
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from ...core.choices import Reply, Results, for_client, peek_body, shows_something
from ...core.flags import BAN, BUDGET, bit_of, finish_reason_of
from ...core.identity import Identity, quantization_of, with_cache
from ...core.reader import Columns
from ...core.reporter import Reporter, Result, ServedModel, observe, without_further_calls
from ...core.scorer import Answer, Stored
from ...core.settings import Settings, ours_in, requested
from ...fitting.checkpoint import served_checkpoint
from ...ops.kernels import native
from ..parts import Proceed, SelfCheckError
from . import PARTS
from .settings import causes_of
from .worker import key_of, receive_rows, send_rows, with_rows

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send
    from vllm import CompletionOutput, LLMEngine
    from vllm.config import VllmConfig
    from vllm.entrypoints.launchers.run_batch import BatchRequestInput, BatchRequestOutput
    from vllm.tokenizers import TokenizerLike
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.output_processor import OutputProcessor, RequestState
    from vllm.v1.engine.parallel_sampling import ParentRequest

_EXCHANGE: contextvars.ContextVar[_Exchange | None] = contextvars.ContextVar("ulens_fast")
_GENERATING = ("/completions", "/completions/batch", "/responses", "/messages", "/invocations")
_HIDDEN_THINKING = "ulens_trace holds the thinking, which include_reasoning=false hides."


class FrontEnd:
    """Scores one engine's answers."""

    def __init__(
        self, settings: Settings, config: VllmConfig, tokenizer: TokenizerLike | None
    ) -> None:
        self._config, model = config, config.model_config
        served = ServedModel(
            tokenizer=getattr(tokenizer, "transformers_tokenizer", tokenizer),  # as Mistral's has
            vocabulary=model.get_vocab_size(),
            config=model.hf_text_config,
            dtype=str(model.dtype).removeprefix("torch."),
            sampling_defaults=model.get_diff_sampling_param(),
            reasoning_parser=config.structured_outputs_config.reasoning_parser,
        )
        self._reporter = Reporter(settings, served)
        self._causes, self._source = causes_of(config), (model.model, model.revision)
        self._log = native.RowLog(settings.columns.width)
        self._observe = functools.partial(observe, model.served_model_name)

    def start(self) -> None:
        """Call it once the weights' files are there. Raises ValueError as `Reporter.start` does."""
        self._reporter.start(*self._checkpoint())
        print(self._reporter.description(), file=sys.stderr)

    def watch(self, processor: OutputProcessor) -> None:
        """What is kept of a request hangs on vLLM's own state for it, and ends with that."""
        states = processor.request_states

        def add_request(
            proceed: Proceed, request: EngineCoreRequest, parent: ParentRequest | None
        ) -> None:
            exchange = _EXCHANGE.get(None)
            given = getattr(request.sampling_params, "extra_args", None)
            options = self.options_of(given, {} if exchange is None else exchange.body)
            # Streamed input has several prompts, and so no single answer.
            is_streamed = request.resumable or request.request_id in states
            proceed()
            if is_streamed:
                return
            state = states[request.request_id]
            state.ulens_rows = native.RequestRows(self._log, key_of(request.request_id))
            turn = None
            with contextlib.suppress(Exception):  # which the answer's scoring will meet, and log
                turn = self._reporter.scorer.thinking.last_turn(state.prompt_token_ids or [])
            state.ulens_finish = functools.partial(
                self._finish, request.sampling_params, options, turn
            )
            state.ulens_deliver = None
            if exchange is not None:
                each = 1 if parent is None else parent.n
                state.ulens_deliver = exchange.expect(
                    state.external_req_id, state.request_index, each
                )

        def process_outputs(proceed: Proceed, outputs: Sequence[EngineCoreOutput]) -> object:
            receive_rows(outputs, self._log)
            return proceed()

        PARTS["request"].wrap(add_request, processor)
        PARTS["outputs"].wrap(process_outputs, processor)
        _wrap_completions()

    def options_of(
        self, extra_args: Mapping[str, object] | None, body: Mapping[str, object]
    ) -> dict[str, object]:
        """Ours among a request's options. A bad one raises the error that vLLM turns into a 400."""
        try:
            given = {**(extra_args or {}), **ours_in(body)}
            options = requested(given, self._reporter.settings.allow_traces)
        except ValueError as error:
            raise VLLMValidationError(str(error)) from None
        if options.get("trace") and _is_off(body.get("include_reasoning")):
            raise VLLMValidationError(_HIDDEN_THINKING)
        return options

    def note_call(
        self,
        proceed: Proceed,
        method: object,
        args: Sequence[object],
        kwargs: Mapping[str, str] | None,
    ) -> object:
        """Wraps a call that goes to the workers, some of which replace the weights."""
        kwargs = kwargs or {}
        if method == "reload_weights" and not args and kwargs.get("weights_iterator") is None:
            if path := kwargs.get("weights_path"):  # which a worker keeps for later reloads too
                self._source = path, None
            self._reporter.reload(*self._checkpoint())
        elif method in ("reload_weights", "start_weight_update", "update_weights"):
            self._reporter.lose_weights()
        return proceed()

    def check_arrival(self, engine: LLMEngine | AsyncLLM) -> None:
        """Sends a made-up step's row down the way from a worker, which the engine never sees."""
        params = SamplingParams(max_tokens=1, top_k=1, extra_args={"ulens_steps": True})
        prompt = {"type": "token", "prompt_token_ids": [0]}
        try:
            request = engine.input_processor.process_inputs("ulens", prompt, params, ("generate",))
        except (ValueError, VLLMValidationError):  # an operator's processor asks more of a request
            return
        engine.input_processor.assign_request_id(request)
        engine.output_processor.add_request(request, None)

        name, row = request.request_id, np.ones(self._reporter.scorer.columns.width, np.float32)
        row[Columns.overrides] = 0
        step = with_rows(ModelRunnerOutput([name]), row, *np.array([[key_of(name)], [0]], np.int64))
        ended = EngineCoreOutput(name, [0], finish_reason=FinishReason.LENGTH)
        message = EngineCoreOutputs(outputs=[ended])
        send_rows(pickle.loads(pickle.dumps(step)), {0: message})
        message = MsgpackDecoder(EngineCoreOutputs).decode(MsgpackEncoder().encode(message))

        [output] = engine.output_processor.process_outputs(message.outputs).request_outputs
        ulens = getattr(output.outputs[0], "ulens", None)
        if ulens is None or ulens["steps"]["entropy"] != [1]:
            raise SelfCheckError("a step's row did not reach its answer")

    def _checkpoint(self) -> tuple[Identity, Stored]:
        config, model = self._config, self._config.model_config
        weights = quantization_of(model.hf_config, model.quantization)
        quantization = with_cache(weights, config.cache_config.cache_dtype)
        depth, cache = model.hf_text_config.num_hidden_layers, config.load_config.download_dir
        return served_checkpoint(*self._source, cache, depth, quantization)

    def _finish(
        self,
        params: SamplingParams,
        options: Mapping[str, object],
        turn: str | None,
        state: RequestState,
        output: CompletionOutput,
    ) -> None:
        """Gives an answer's last output its `ulens`, which is None if the answer has no token."""
        generated, stop = state.detokenizer.output_token_ids, output.stop_reason
        token_ids = array.array("q", struct.pack(f"{len(generated)}q", *generated))  # twice as fast
        causes = self._causes
        bans = params.logit_bias or params.allowed_token_ids or params.bad_words
        if params.min_tokens and not bans:  # vLLM keeps a least length in its stage of biases
            causes = [BUDGET if cause == BAN else cause for cause in causes]
        trims = not params.include_stop_str_in_output
        answer = Answer(
            prompt=state.prompt_token_ids or [],
            token_ids=token_ids,
            finish_reason=finish_reason_of(output.finish_reason) or "unknown",
            end_token=output.finish_reason == "stop" and not isinstance(stop, str),
            at_limit=len(token_ids) == params.max_tokens,
            stop_strings=[stop] if trims and isinstance(stop, str) else (),
            causes=causes,
            trims_stop=trims,
            turn=turn,
        )
        # vLLM makes requests of one token for its own ends, such as beam search.
        counted = None if params.max_tokens == 1 else self._observe
        rows = state.ulens_rows.record(state.prompt_len - 1, token_ids)
        record = self._reporter.scorer.columns.unpack(rows)
        if params.trace_decode_token_ids:  # given tokens replace those that were judged
            record = record.copy()
            unwanted = record[:, Columns.token_logit] < record[:, Columns.logit_max]
            record[:, Columns.overrides] = unwanted * bit_of(BAN)
        output.ulens = self._reporter.result(
            answer, record, options, bool(state.lora_name), counted
        )
        if state.ulens_deliver is not None:
            state.ulens_deliver(output.ulens)
        # If its reader lags, vLLM merges this into an earlier output, by the fields that it knows.
        waiting = getattr(state.queue, "output", None)
        for earlier in getattr(waiting, "outputs", ()):
            if earlier.index == output.index:
                earlier.ulens = output.ulens


@functools.cache
def _wrap_completions() -> None:
    make_output = pkgutil.resolve_name(PARTS["completion"].path)

    # Each token of a stream would pay for `Part.wrap`, and even for *args.
    def new_completion_output(
        self: RequestState, token_ids: object, finish_reason: object, stop_reason: object
    ) -> CompletionOutput:
        output = make_output(self, token_ids, finish_reason, stop_reason)
        if finish_reason is not None and output.finished() and hasattr(self, "ulens_finish"):
            self.ulens_finish(self, output)
        return output

    PARTS["completion"].replace(new_completion_output)


class Layer:
    """The ASGI layer around vLLM's routes, which puts `ulens` into their responses."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._stored: dict[str, Results] = {}  # by a response's id, for as long as vLLM keeps it

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Passes on untouched whatever is not a generation, or a look at a stored one."""
        engine = getattr(scope["app"].state, "engine_client", None)
        front_end = getattr(engine, "ulens_front_end", None)
        if scope["type"] == "http" and front_end is not None:
            path = scope["path"]
            stored_id = path.partition("/v1/responses/")[2].removesuffix("/cancel")
            if stored_id in self._stored:
                send = Reply(send, self._stored[stored_id]).send
            elif scope["method"] == "POST" and path.endswith(_GENERATING):
                return await self._generate(front_end, scope, receive, send)
        return await self._app(scope, receive, send)

    async def _generate(
        self, front_end: FrontEnd, scope: Scope, receive: Receive, send: Send
    ) -> None:
        body, receive = await peek_body(receive)
        try:  # here, since the engine's own check would come after a stream's status line
            front_end.options_of(None, body)
        except VLLMValidationError as error:
            is_anthropic = scope["path"].endswith("/messages")
            kind = "invalid_request_error" if is_anthropic else "BadRequestError"
            detail = {"message": str(error), "type": kind, "param": None, "code": 400}
            return await JSONResponse({"type": "error", "error": detail}, 400)(scope, receive, send)

        reply = Reply(send, {})
        with _Exchange(scope["path"], body, reply.results, reply.silent, self._stored).current():
            await self._app(scope, receive, reply.send)


async def score_line(
    proceed: Callable[[], Awaitable[BatchRequestOutput]], request: BatchRequestInput
) -> BatchRequestOutput:
    """Wraps the answering of one line of `vllm run-batch`, which has no ASGI application."""
    results: Results = {}
    with _Exchange(request.url, dict(request.body), results, set(), {}).current():
        line = await proceed()
    if results:
        for choice in getattr(line.response.body, "choices", ()):  # an error has none
            choice.ulens = for_client(
                results.get(choice.index), shows_something(choice.model_dump())
            )
    return line


class _Exchange(NamedTuple):
    """A client's request to generate. Its `results` and `silent` are as in `Reply`."""

    path: str
    body: Mapping[str, object]
    results: Results
    silent: set[int]
    stored: dict[str, Results]

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Claims the engine requests that this task, or a child of it, makes in the block."""
        # Beam search makes requests of its own. With max_tokens=0, vLLM samples a token to drop it.
        searches = not _is_off(self.body.get("use_beam_search", False))
        only_echoes = self.body.get("echo") and _is_off(self.body.get("max_tokens"))
        earlier = _EXCHANGE.set(None if searches or only_echoes else self)
        try:
            yield
        finally:
            _EXCHANGE.reset(earlier)

    def expect(self, request_id: str, index: int, each: int) -> Callable[[Result | None], None]:
        """Takes one of the `each` answers to an engine request. Returns where its result goes."""
        if self.path.endswith("/responses"):  # with built-in tools, the last turn's result stays
            if envs.VLLM_ENABLE_RESPONSES_API_STORE and not _is_off(self.body.get("store")):
                self.stored[request_id.rpartition("_")[0]] = self.results
        elif request_id.startswith("cmpl-"):  # a completion, whose prompts are numbered
            index += each * int(request_id.rpartition("-")[2])
        else:
            if self.path.endswith("/batch"):
                index += int(request_id.rpartition("_")[2])
            self.silent.add(index)
        return functools.partial(self._deliver, index)

    def _deliver(self, index: int, result: Result | None) -> None:
        choice = self.body.get("tool_choice")
        anthropic = isinstance(choice, dict) and choice.get("disable_parallel_tool_use")
        if result is not None and (anthropic or _is_off(self.body.get("parallel_tool_calls"))):
            result = without_further_calls(result)
        self.results[index] = result


def _is_off(value: object) -> bool:
    """Whether pydantic takes a field of a request's JSON for false, or for zero."""
    return str(value).lower() in ("false", "0", "0.0", "f", "n", "no", "off")
