"""The options that choose a model, and loading it."""

from __future__ import annotations

import argparse
from typing import Any

import torch

from .. import Lens, Space, attach

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)"
    )
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="default: bfloat16 where the hardware computes in it, otherwise float32",
    )
    parser.add_argument("--device", help="default: the accelerator if there is one, otherwise cpu")


def add_lens_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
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


def default_device() -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return torch.device("cpu") if accelerator is None else torch.device(accelerator.type, 0)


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

    return AutoTokenizer.from_pretrained(arguments.model, trust_remote_code=False)


def load_model(arguments: argparse.Namespace) -> Any:
    from transformers import AutoModelForCausalLM

    device = torch.device(arguments.device) if arguments.device else default_device()
    if device.type not in ("cpu", default_device().type):
        raise ValueError(f"This machine's PyTorch has no {device.type} device.")
    dtype = fast_dtype(device) if arguments.dtype == "auto" else getattr(torch, arguments.dtype)
    return AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=dtype, trust_remote_code=False
    ).to(device)


def think_end(arguments: argparse.Namespace) -> str | None:
    return None if arguments.think_end.lower() == "none" else str(arguments.think_end)


def load_with_lens(
    arguments: argparse.Namespace, tokenizer: Any, deepconf: bool = False
) -> tuple[Any, Lens]:
    space = Space.load(arguments.space) if arguments.space else None
    model = load_model(arguments)
    marker = think_end(arguments)
    return model, attach(model, tokenizer, space=space, think_end=marker, deepconf=deepconf)
