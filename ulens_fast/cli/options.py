"""The options that choose a model, and loading it."""

from __future__ import annotations

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..core.space import Space
from ..engines.hf.lens import Lens, attach

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def add_model_arguments(
    parser: argparse.ArgumentParser, default_model: str | None = DEFAULT_MODEL
) -> None:
    default = " (default: %(default)s)" if default_model else ""
    parser.add_argument("--model", default=default_model, help=f"a Hub name or a folder{default}")
    parser.add_argument("--revision", help="a branch, tag or commit of the model on the Hub")
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="default: bfloat16 where the hardware computes in it, otherwise float32",
    )
    parser.add_argument("--device", help="default: the accelerator if there is one, otherwise cpu")


def add_lens_arguments(
    parser: argparse.ArgumentParser, default_model: str | None = DEFAULT_MODEL
) -> None:
    add_model_arguments(parser, default_model)
    parser.add_argument("--space", metavar="FILE", help="a space saved by `ulens-fast fit`")
    parser.add_argument(
        "--think-end",
        default="auto",
        metavar="TEXT",
        help='the marker that ends the thinking, or "none" (default: ask the tokenizer)',
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def bounded(kind: type[int | float], lowest: float, highest: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not lowest <= kind(text) <= highest:
            raise argparse.ArgumentTypeError(f"must be from {lowest} to {highest}, not {text}")
        return kind(text)

    return number


def inclusive_range(text: str) -> range:
    if not (ends := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text.strip())):
        raise argparse.ArgumentTypeError(f"must be like 12 or 12-20, not {text!r:.60}")
    if not (numbers := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
        raise argparse.ArgumentTypeError(f"must run upwards, not {text}")
    return numbers


def block_list(text: str) -> list[int]:
    # Far past any model's depth, and so refused by name once the model is known.
    return [block for part in text.split(",") for block in inclusive_range(part)[:10_000]]


def require_writable(path: Path | None, option: str) -> None:
    if path is not None and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise ValueError(f"{option} must be a file in a folder that can be written to: {path}")


def default_device() -> torch.device:
    """Under a launcher, each process of a machine takes the next device."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count()
    return torch.device(accelerator.type, index)


def fast_dtype(device: torch.device) -> torch.dtype:
    """Emulated bfloat16 is several times slower than float32."""
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))
    else:
        native = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def load_tokenizer(arguments: argparse.Namespace) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(
        arguments.model, revision=arguments.revision, trust_remote_code=False
    )


def load_model(arguments: argparse.Namespace) -> Any:
    from transformers import AutoModelForCausalLM

    device = torch.device(arguments.device) if arguments.device else default_device()
    if device.type not in ("cpu", default_device().type):
        raise ValueError(f"This machine's PyTorch has no {device.type} device.")
    dtype = fast_dtype(device) if arguments.dtype == "auto" else getattr(torch, arguments.dtype)
    return AutoModelForCausalLM.from_pretrained(
        arguments.model, revision=arguments.revision, dtype=dtype, trust_remote_code=False
    ).to(device)


def think_end(arguments: argparse.Namespace) -> str | None:
    return None if arguments.think_end.lower() == "none" else str(arguments.think_end)


def load_with_lens(
    arguments: argparse.Namespace, tokenizer: Any, deepconf: bool = False, block: int | None = None
) -> tuple[Any, Lens]:
    space = Space.load(arguments.space) if arguments.space else None
    model = load_model(arguments)
    if block is not None:
        space = Space.fit(model, tokenizer, block=block)
    marker = think_end(arguments)
    return model, attach(model, tokenizer, space=space, think_end=marker, deepconf=deepconf)


def default_budget(lens: Lens) -> int:
    return 4096 if lens.think_end else 512


def room_after(prompt_tokens: int, model: Any, name: str) -> float:
    """How many tokens the model's context leaves for an answer."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
    if prompt_tokens >= context:
        raise ValueError(f"{name} has {prompt_tokens} tokens; the model takes {context}.")
    return context - prompt_tokens
