"""Logs in the forms that other tools write, as rows with this package's own columns."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

from ..client import ulens_of
from .tables import Row, read_rows
from .text import with_plain_keys

_THEIR_COLUMNS = ("request", "body", "conversations", "conversation", "instruction")
_ASKING = ("prompt", "question", "messages", "prompt_ids")
_OF_A_REQUEST = ("messages", "prompt", "tools", "chat_template_kwargs")
_OF_A_CHOICE = ("finish_reason", "stop_reason", "matched_stop")
_OF_A_MESSAGE = ("tool_calls", "reasoning", "reasoning_content")


def read_log(path: Path, columns: Sequence[str], requests: Path | None = None) -> list[Row]:
    """As `read_rows`, for OpenAI's requests, responses and batches, ShareGPT and Alpaca too.

    `requests` is the input of a batch whose output is in `path`. One file may also hold both.
    """
    rows = read_rows(path, (*columns, *_THEIR_COLUMNS))
    rows = _joined(rows, read_rows(requests, _THEIR_COLUMNS) if requests else [])
    answered, failed = list(filterfalse(_has_failed, rows)), list(filter(_has_failed, rows))
    if not answered:
        raise ValueError(f"Every request in {path} failed, so it holds no answers.")
    if failed:
        first = f"The first is at {failed[0].place}."
        print(f"{len(failed):,} of the requests failed, and are left out. {first}", file=sys.stderr)
    return [_from_a_data_set(one) for row in answered for one in _by_choice(_with_request(row))]


def _with(row: Row, fields: Mapping[str, object], *without: str) -> Row:
    kept = {name: value for name, value in row.fields.items() if name not in without}
    return dataclasses.replace(row, fields={**kept, **fields})


def _object(row: Row, name: str) -> dict[str, Any] | None:
    """A field that holds an object, which in a CSV file is its JSON."""
    value = row.fields.get(name)
    if row.is_csv and str(value).lstrip().startswith("{"):
        value = row.nested(name)
    return with_plain_keys(value, str(row.place)) if isinstance(value, dict) else None


def _is_batch_input(row: Row) -> bool:
    return row.has("custom_id") and row.has("body") and "response" not in row.fields


def _joined(rows: list[Row], requests: list[Row]) -> list[Row]:
    """Gives each line of a batch's output the request that has its `custom_id`."""
    outputs = [row for row in rows if not _is_batch_input(row)]
    if not outputs or not (requests or len(outputs) < len(rows)):
        return rows
    bodies = {}
    for row in (*requests, *filter(_is_batch_input, rows)):
        if not _is_batch_input(row) or (name := row.text("custom_id")) in bodies:
            row.refuse('a batch\'s request needs a "body", and a "custom_id" of its own')
        bodies[name] = _object(row, "body")
    names = [row.text("custom_id") for row in outputs]
    for row, name in zip(outputs, names, strict=True):
        if name not in bodies:
            row.refuse(f"no request has the custom_id {name!r:.60}")
    if unanswered := len(bodies.keys() - set(names)):
        print(f"{unanswered:,} of the batch's requests have no response.", file=sys.stderr)
    return [_with(row, {"request": bodies[name]}) for row, name in zip(outputs, names, strict=True)]


def _is_of_the_api(row: Row) -> bool:
    return row.has("request") or row.has("custom_id")


def _response(row: Row) -> dict[str, Any] | None:
    """The server's reply. Another table's cell may hold an answer in JSON, which is only text."""
    if row.is_csv and not (_is_of_the_api(row) and "prompt" not in row.fields):
        return None
    return _object(row, "response")


def _has_failed(row: Row) -> bool:
    if not _is_of_the_api(row):
        return False
    if (response := _response(row)) is None:
        return row.is_filled("error") and not row.has("response")
    return bool(response.get("error")) or response.get("status_code", 200) != 200


def _with_request(row: Row) -> Row:
    """Moves a request's prompt into columns. Its other settings stay where they are."""
    if _is_batch_input(row):
        row = _with(row, {"request": row.fields["body"]}, "body")
    request = _object(row, "request") or {}
    request = request.get("body") or request
    if not isinstance(request, dict) or request.keys().isdisjoint(("messages", "prompt")):
        return row
    if isinstance(extra := request.get("extra_body"), dict):
        request = request | extra
    asked = {name: request[name] for name in _OF_A_REQUEST if name in request}
    rest = {name: value for name, value in request.items() if name not in asked}
    fields = {**asked, "request": rest}
    if (response := _response(row)) is not None:
        fields["response"] = response
    if row.has("custom_id"):
        fields["id"] = row.fields["custom_id"]
    return dataclasses.replace(_with(row, fields), is_raw="prompt" in asked)


def _by_choice(row: Row) -> Iterator[Row]:
    """A row for each choice of a response. Any other row is left as it is."""
    given = row.fields.get("response")
    response = given if isinstance(given, dict) else _response(row) or {}
    reply = response.get("body") or response
    choices = reply.get("choices") if isinstance(reply, dict) else None
    if not (isinstance(choices, list) and choices and all(type(c) is dict for c in choices)):
        if response and _is_of_the_api(row) and row.fields.keys().isdisjoint(("ulens", "score")):
            row.refuse('"response" has no "choices", as a whole chat completion or completion has')
        yield row
        return
    prompts = _prompts_of(row)
    each, left = divmod(len(choices), len(prompts))
    if left:
        row.refuse(f"{len(prompts)} prompts cannot have {len(choices)} choices")
    for place, choice in enumerate(choices):
        seed = {"seed": place % each} if each > 1 else {}
        yield _with(row, {**prompts[place // each], **_answer_in(choice), **seed})


def _prompts_of(row: Row) -> list[dict[str, str]]:
    """The columns that tell apart the prompts of a request for completions, if it has several."""
    texts = row.fields["prompt"] if row.is_raw else None
    if not (isinstance(texts, list) and texts and all(type(text) is str for text in texts)):
        return [{}]
    if not row.has("id"):
        return [{"prompt": text} for text in texts]
    return [{"prompt": text, "id": f"{row.text('id')}.{n}"} for n, text in enumerate(texts)]


def _answer_in(choice: Mapping[str, Any]) -> dict[str, object]:
    message = choice["message"] if isinstance(choice.get("message"), dict) else {}
    fields = {name: choice[name] for name in _OF_A_CHOICE if name in choice}
    fields |= {name: message[name] for name in _OF_A_MESSAGE if message.get(name)}
    if "ulens" in choice or ulens_of(choice):
        fields["ulens"] = ulens_of(choice)
    text = choice.get("text") or message.get("content") or message.get("refusal") or ""
    return {**fields, "response": text}


def _from_a_data_set(row: Row) -> Row:
    """ShareGPT's and Alpaca's columns count only where a row has none of ours."""
    if any(map(row.has, _ASKING)):
        return row
    for name in filter(row.has, ("conversations", "conversation")):
        if isinstance(turns := row.nested(name), list):
            return _with(row, {"messages": [_message(row, turn) for turn in turns]}, name)
    if not row.has("instruction"):
        return row
    parts = [str(row.fields[name]) for name in ("instruction", "input") if row.has(name)]
    row = _with(row, {"prompt": "\n\n".join(parts)}, "instruction", "input")
    if "output" in row.fields and not row.has("response"):
        return _with(row, {"response": row.fields["output"]}, "output")
    return row


def _message(row: Row, turn: object) -> object:
    """ShareGPT's turn, in which LLaMA-Factory names a tool's call and result by their roles."""
    fields = with_plain_keys(turn, f"{row.place}: each turn")
    if not fields.keys() >= {"from", "value"}:
        return fields
    role, value = fields.pop("from"), fields.pop("value")
    if role == "function_call":
        call = dataclasses.replace(row, fields={role: value}).nested(role)
        return {**fields, "role": "assistant", "tool_calls": call}
    return {**fields, "role": "tool" if role == "observation" else role, "content": value}
