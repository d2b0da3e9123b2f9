"""The entry point, and the subclasses that it names in `worker_cls` and `scheduler_cls`.

`register` wraps only three constructors, which do nothing more unless their config names the
plugin. So on any release, vLLM without that config runs as it would without this package.
"""

from __future__ import annotations

import functools
import logging
import os
import pkgutil
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from ..parts import Proceed, checking
from . import BATCH_RUNNER, IN_FRONT_END, IN_SERVER, IN_WORKER, PARTS, release, require_parts_in
from .settings import is_enabled, is_pinned, pin, require_servable, settings_of

if TYPE_CHECKING:
    from starlette.applications import Starlette
    from vllm import LLMEngine
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.worker.gpu_worker import Worker

    from .worker import Tap
else:
    Scheduler = Worker = object  # the true bases are those that each config names


@functools.cache
def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    for name, wrapper in (("config", _configure), ("engine", _start), ("server", _start_server)):
        if fault := PARTS[name].fault():
            logging.getLogger("ulens_fast").warning("ulens_fast cannot serve vLLM: %s.", fault)
        else:
            PARTS[name].wrap(wrapper)


def _configure(proceed: Proceed, config: VllmConfig) -> None:
    wanted = is_enabled(config) and config.model_config is not None
    proceed()
    if not wanted:
        return
    require_parts_in(IN_FRONT_END)
    with checking("the config", release()):
        if not is_pinned(config):  # vLLM derives further configs, for parts of a model
            settings = settings_of(config)
            require_servable(config, settings)
            pin(config, settings)
        parallel, scheduling = config.parallel_config, config.scheduler_config
        parallel.worker_cls = _name_over(ReadingWorker, parallel.worker_cls)
        base = scheduling.scheduler_cls or scheduling.get_scheduler_cls()
        scheduling.scheduler_cls = _name_over(SendingScheduler, base)


def _name_over(mixin: type, base: str | type) -> str | type:
    """A name by which any process finds `mixin` over `base`, which may be the operator's own."""
    if isinstance(base, type):
        if issubclass(base, mixin):
            return base
        if "." in base.__qualname__:  # it has no name to be imported by
            return type(base.__name__, (mixin, base), {})
        base = f"{base.__module__}.{base.__name__}"
    if base.startswith(f"{__name__}."):
        return base
    return f"{__name__}.{mixin.__name__}:{base.replace('.', '/')}"


@functools.cache
def __getattr__(name: str) -> type:
    """Makes the class that `_name_over` has named."""
    mixin, _, path = name.partition(":")
    if not path:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    base = pkgutil.resolve_name(path.replace("/", "."))
    return type(base.__name__, (globals()[mixin], base), {})


class ReadingWorker(Worker):
    """Goes over the class of vLLM's worker. Only that of the last pipeline stage has a tap."""

    _ulens_tap: Tap | None = None

    def load_model(self, *args: object, **kwargs: object) -> None:
        """Asks for the states once the weights are loaded, before any buffer is sized for them."""
        if not is_enabled(self.vllm_config):  # it may be a copy of a config that had the plugin
            return super().load_model(*args, **kwargs)
        require_parts_in(IN_WORKER)
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        from .worker import Tap, ask_for_states

        runner, settings = self.model_runner, settings_of(self.vllm_config, judges=False)
        if not isinstance(runner, GPUModelRunner):
            raise ValueError(f"ulens_fast cannot read vLLM's {type(runner).__name__}.")
        # Some models can be told their layers only once, so vLLM is kept from doing it first.
        drafts, runner.use_aux_hidden_state_outputs = runner.use_aux_hidden_state_outputs, False
        returned: list[list[int]] = []

        def ask(proceed: Proceed) -> object:
            with checking("the model", release()):
                returned[:] = ask_for_states(runner, settings.blocks, drafts)
            return proceed()

        with PARTS["loaded"].wrapping(ask):
            super().load_model(*args, **kwargs)
        if runner.is_last_pp_rank:
            with checking("the model runner", release()):
                self._ulens_tap = Tap(runner, settings, *returned)

    def compile_or_warm_up_model(self, *args: object, **kwargs: object) -> object:
        """Checks the readings first, since vLLM seeds its generators at the end of this."""
        from .worker import eager_pass

        with torch.inference_mode(), checking("the readings", release()):
            if self._ulens_tap is not None:
                self._ulens_tap.check_states()
                self._ulens_tap.check_rows()
            elif is_enabled(self.vllm_config):
                eager_pass(self.model_runner)
        return super().compile_or_warm_up_model(*args, **kwargs)

    def sample_tokens(self, *args: object, **kwargs: object) -> object:
        """Adds the step's rows to its output."""
        output = super().sample_tokens(*args, **kwargs)
        if self._ulens_tap is not None:
            self._ulens_tap.load(output)
        return output


class SendingScheduler(Scheduler):
    """Goes over the class of vLLM's scheduler."""

    @functools.cached_property
    def _ulens_send(self) -> Proceed:
        from .worker import send_rows

        return send_rows

    def update_from_output(
        self, scheduler_output: object, model_runner_output: ModelRunnerOutput, **kwargs: object
    ) -> Mapping[int, EngineCoreOutputs]:
        """Passes the step's rows on to the front ends."""
        outputs = super().update_from_output(scheduler_output, model_runner_output, **kwargs)
        self._ulens_send(model_runner_output, outputs)
        return outputs


def _start(
    proceed: Proceed, engine: LLMEngine | AsyncLLM, config: VllmConfig, rpc: str = "engine_rpc"
) -> None:
    if not is_enabled(config):
        proceed()
        return
    require_parts_in(IN_FRONT_END)
    with checking("the front end", release()):
        from vllm.tokenizers import cached_tokenizer_from_config

        from .front_end import FrontEnd

    settings = settings_of(config)
    require_servable(config, settings)  # it may have been pinned for another engine
    front_end = FrontEnd(settings, config, cached_tokenizer_from_config(config.model_config))
    if os.path.isdir(config.model_config.model):  # so that a refusal need not wait for the engine
        front_end.start()
        proceed()
    else:
        proceed()
        front_end.start()
    with checking("the front end", release()):
        PARTS[rpc].wrap(front_end.note_call, engine)
        front_end.watch(engine.output_processor)
        front_end.check_arrival(engine)
    engine.ulens_front_end = front_end


def _start_server(proceed: Proceed, engine: AsyncLLM, config: VllmConfig) -> None:
    if is_enabled(config):
        _wrap_launchers()
    _start(proceed, engine, config, "server_rpc")


@functools.cache
def _wrap_launchers() -> None:
    with checking("the front end", release()):
        from .front_end import Layer, score_line

    def add_first(proceed: Proceed, app: Starlette) -> object:
        app.add_middleware(Layer)  # the innermost, so that it comes after any check of a key
        return proceed()

    if BATCH_RUNNER in sys.modules:
        require_parts_in((BATCH_RUNNER,))
        PARTS["batch"].wrap(score_line)
    require_parts_in(IN_SERVER)
    PARTS["app"].wrap(add_first)
