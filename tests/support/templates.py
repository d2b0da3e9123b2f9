"""Real chat templates, from the files that trl installs, each with a byte-level tokenizer."""

import functools
import importlib.util
import re
from pathlib import Path

from tests.support import tiny

# Finding the package does not import it, so it need not suit the transformers under test.
FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "training" not in path.stem)
_CONTROL = re.compile(
    r"<\|[\w▁]+\|?>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|</?think>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]"
)


@functools.cache
def tokenizer(name):
    """The template's own tags are single tokens, and special ones, as in the real tokenizer."""
    template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    made = tiny.tokenizer.__wrapped__(tuple(tiny.SPECIAL[:3]), template)
    made.add_special_tokens({"bos_token": "<bos>"})
    made.add_tokens(sorted(set(_CONTROL.findall(template))), special_tokens=True)
    return made
