"""GGUF files, made by the converter of the llama.cpp that is under test."""

import sys
from pathlib import Path

import llama_cpp
import pytest

SOURCE = Path(sys.prefix, "source", "vendor", "llama.cpp")  # where `make` unpacks it


def converted(folder, path, kind, *options):
    """`kind` is "f16", "bf16" or "f32"."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SOURCE)
        import convert_hf_to_gguf
        from conversion.base import TextModel

        if Path(folder).name == "model":  # one of ours, whose tokenizer it does not know
            patch.setattr(TextModel, "get_vocab_base_pre", lambda *_: "gpt-2")
        patch.setattr(
            sys,
            "argv",
            ["convert", str(folder), "--outtype", kind, "--outfile", str(path), *options],
        )
        convert_hf_to_gguf.main()
    return str(path)


def quantized(source, path, kind):
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert llama_cpp.llama_model_quantize(str(source).encode(), str(path).encode(), options) == 0
    return str(path)
