"""Writes api.md from the docstrings, and cli.md from the commands' options.

python -m docs.generate

The pages are committed, so that they can be read without building the site.
"""

from __future__ import annotations

import argparse
import inspect
from collections.abc import Iterator
from pathlib import Path

import griffe

import ulens_fast
from ulens_fast import cli, client, evaluation, langchain
from ulens_fast.cli.answering import serve_parser
from ulens_fast.core.lens import StreamedToken
from ulens_fast.core.reading import AnswerReading, Reading

# Whatever these pages show is public, and must go on working. So a class's members are listed.
FUNCTIONS_AND_CLASSES: list[tuple[str, object, str]] = [
    ("attach", ulens_fast.attach, ""),
    ("Lens", ulens_fast.Lens, "last score stream read detach space grounding backend think_end"),
    (
        "Trace",
        ulens_fast.Trace,
        "text decision percentile why_no_percentile ungrounded ungrounded_percentile spans score "
        "kinds dominant looping mean_entropy readout_at readout_shares peak_alignment baselines "
        "signals grounding_id tokens shares token_shares to_dict from_dict to_html plot",
    ),
    ("Span", ulens_fast.Span, ""),
    ("Policy", ulens_fast.Policy, "fit decide accepts probability allows_forced save load"),
    ("Decision", ulens_fast.Decision, ""),
    ("Grounding", ulens_fast.Grounding, "fit id save load"),
    ("Reference", ulens_fast.Reference, "fit percentile kinds save load"),
    ("Space", ulens_fast.Space, "fit fit_blocks from_lens read id save load"),
    ("Tracer", ulens_fast.Tracer, "blocks start step finish discard"),
    ("StopWhenUncertain", ulens_fast.StopWhenUncertain, ""),
    ("client.ulens_of", client.ulens_of, ""),
    ("langchain.ChatULens", langchain.ChatULens, ""),
    ("evaluation.run", evaluation.run, ""),
    ("evaluation.metrics", evaluation.metrics, ""),
    ("evaluation.grade", evaluation.grade, ""),
    ("steer", ulens_fast.steer, ""),
    ("sort_words", ulens_fast.sort_words, ""),
    ("suggest_words", ulens_fast.suggest_words, ""),
    ("JacobianLens", ulens_fast.JacobianLens, "fit merge top_words save load"),
    ("fused_readout", ulens_fast.fused_readout, ""),
    ("UnsupportedModelError", ulens_fast.UnsupportedModelError, ""),
    ("A streamed token", StreamedToken, ""),
    ("A reading", Reading, "cone shares"),
    ("A reading of an answer", AnswerReading, "readout_shares"),
]
_CALLED = (ulens_fast.Tracer, ulens_fast.StopWhenUncertain)  # the classes that users construct
_NOT_PUBLIC = {
    *("scorer", "reader", "causes", "probes", "marker", "space_sketch"),
    *("curve", "combination", "calibration", "means", "deviations"),
}
_TABLES = {"parameters": "Argument", "attributes": "Attribute"}
_NOTICE = "<!-- `make docs-reference` writes this page. Edit docs/generate.py or the source. -->"

_API = """# Python API

These are the public names of `ulens_fast`, and any others may change.
[Concepts](concepts.md) defines the terms. In a shape, B is the number of answers in a batch,
T the number of tokens, V the size of the vocabulary, D the width of a hidden state, and K the
number of directions."""

_COMMANDS = """# Commands

`python -m ulens_fast` is the same command as `ulens-fast`. Results go to stdout. Progress, notices
and errors go to stderr. An error is one line, and setting `ULENS_FAST_DEBUG=1` shows its traceback
too. No command overwrites its own input, or a file of an evaluation run.

`--model` is a name on the Hugging Face Hub, or the folder of a model or of a PEFT adapter. Every
command but `score` also takes a [GGUF file](serving.md#llamacpp). Models that also read images,
such as Mistral3 and Qwen2.5-VL, are used on text alone.

[Logs](logs.md) describes the files that `score` reads and writes, [evaluation](evaluation.md)
those of `eval` and `calibrate`, and [views](views.md) what `ask` and `view` show."""


def api_page() -> str:
    blocks = [_NOTICE, _API]
    for title, thing, members in FUNCTIONS_AND_CLASSES:
        blocks += [f"## {title}", *_described(title, thing)]
        for member in members.split():
            name = f"{thing.__name__}.{member}"
            blocks += [f"### {name if ' ' not in title else member}"]
            blocks += _described(name, getattr(thing, member))
    return "\n\n".join(blocks) + "\n"


def _described(name: str, thing: object) -> Iterator[str]:
    if inspect.isfunction(thing) or inspect.ismethod(thing) or thing in _CALLED:
        yield _code(f"{name}({_parameters(thing)})")
    docstring = griffe.Docstring(inspect.getdoc(thing))
    for section in docstring.parse("google", warnings=False, returns_multiple_items=False):
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind in _TABLES:
            rows = {entry.name: entry.description for entry in section.value}
            public = {name: text for name, text in rows.items() if name not in _NOT_PUBLIC}
            if public:
                yield _table(_TABLES[kind], public)
        elif kind == "raises":
            yield from (f"**Raises `{e.annotation}`:** {e.description}" for e in section.value)
        elif kind in ("returns", "yields"):
            yield f"**{kind.capitalize()}:** {section.value[0].description}"
        elif kind == "admonition" and section.title == "Example":
            yield _code(section.value.contents)
        else:
            raise ValueError(f"The docstring of {name} has a section of the kind {kind}.")


def _parameters(function: object) -> str:
    """Without their types, most of which are private aliases that the text explains."""
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
    listed = str(inspect.Signature(bare))[1:-1].replace("'", '"')
    return listed if len(listed) < 80 else "\n    " + listed.replace(", ", ",\n    ") + ",\n"


def _code(text: str) -> str:
    return f"```python\n{text}\n```"


def _table(heading: str, rows: dict[str, str]) -> str:
    lines = [f"| {heading} | Meaning |", "| --- | --- |"]
    for name, text in rows.items():
        meaning = " ".join(text.split()).replace("|", r"\|")
        lines.append(f"| `{name}` | {meaning} |")
    return "\n".join(lines)


def commands_page() -> str:
    blocks = [_NOTICE, _COMMANDS]
    for name, command in cli.COMMANDS.items():
        if name == "serve":  # it passes on whatever its own parser does not know
            parser = serve_parser()
        else:
            command.declare(parser := argparse.ArgumentParser(add_help=False))
        options = {_spelling(action): _help(action) for action in parser._actions}
        blocks += [f"## {name}", command.summary, _table("Option", options)]
    return "\n\n".join(blocks) + "\n"


def _spelling(action: argparse.Action) -> str:
    value = action.metavar or action.dest.upper()
    if not action.option_strings:
        return value
    values = {0: "", "?": f" [{value}]", "+": f" {value} ..."}.get(action.nargs, f" {value}")
    return "`, `".join(option + values for option in action.option_strings)


def _help(action: argparse.Action) -> str:
    text = action.help % vars(action)
    choices = ", ".join(f"`{choice}`" for choice in action.choices or ())
    return f"{text[0].upper()}{text[1:]}." + (f" It is one of {choices}." if choices else "")


PAGES = {"api.md": api_page, "cli.md": commands_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        Path(__file__).with_name(file).write_text(page(), encoding="utf-8")
