"""An `Engine` for each kind of model that can be evaluated."""

from __future__ import annotations

import datetime
from typing import Any

from ...core.space import Space
from ...engines.llama_cpp.loading import is_llama
from ...models.anatomy import Anatomy
from ...models.loading import is_gguf
from ..settings import Settings
from .engine import Chats, Engine
from .hf import TransformersEngine
from .llama_cpp import LlamaEngine
from .server import Address, ServerEngine, is_url


def name_of(model: Any) -> str:
    """What messages call a model, a file or a server. It holds no password."""
    if isinstance(model, str):
        return Address.of(model).shown if is_url(model) else model
    return str(model.model_path if is_llama(model) else Anatomy.of(model).model.name_or_path)


def engine_for(
    model: Any,
    tokenizer: Any,
    settings: Settings,
    chats: Chats,
    space: Space | None,
    today: datetime.date,
) -> Engine:
    """Without a `space`, it takes the model's own. `today` is the date that prompts may show."""
    if is_url(model):
        return ServerEngine(Address.of(model), settings, chats)
    if settings.extra_body:
        raise ValueError("extra_body goes in a server's requests, and this model is no server.")
    kind = LlamaEngine if is_gguf(model) or is_llama(model) else TransformersEngine
    return kind(model, tokenizer, settings, chats, space, today)
