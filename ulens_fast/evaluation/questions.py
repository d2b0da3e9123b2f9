"""Questions, from a file or a named benchmark, and the prompts that ask them."""

from __future__ import annotations

import datetime
import hashlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..extras import require_extra
from ..files.formats import digest
from ..files.logs import read_log
from ..files.tables import Row
from ..files.text import Place
from ..models.chat import (
    Message,
    TemplatedChat,
    can_chat,
    has_built_in_template,
    text_ids,
    with_arguments_as_text,
)
from ..models.conversations import (
    INSTRUCTING_ROLES,
    ONE_QUESTION,
    PROMPT_COLUMNS,
    Conversation,
    conversation_in,
    has_response,
    question_index,
    unused_columns,
    with_question,
)
from .grading import LETTERS, grade_for, letter_of, looks_like_maths

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers import PreTrainedTokenizerBase

Fields = dict[str, object]

UNGRADED = "none"
INSTRUCTIONS = {
    "choice": 'Choose the right option. End your reply with "The answer is (X)", where X is its '
    "letter.",
    "short": "Answer this question in one short sentence.",
    "math": "Solve this problem, and write the final result inside \\boxed{}.",
    UNGRADED: "",
}
_NO_TOOLS = "The chat template has no place for 'tools', so the model does not see them."
_DATE = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_MAY_BE_ANSWERS = re.compile(
    r"(^|_)(answers?|solutions?|targets?|gold|truth|expected|correct|aliases)($|_)|^(label|key)$"
)
_OPTION_PREFIXES = ("", "option_", "choice_")
# The part of Omni-MATH whose answers can be checked by rule.
_OMNI_MATH = (
    "https://raw.githubusercontent.com/KbsdJames/omni-math-rule/"
    "4793415ef37d31c9cdb4e5b82dbe172f76f8cf08/omni_math_rule.jsonl"
)
_HARD_MATHS_FROM = 4.25


class NamedSet(NamedTuple):
    """A benchmark: its grader, and what yields its rows."""

    grader: str
    load: Callable[[], Iterator[Fields]]


def _load(*path: str, **options: str) -> Dataset:
    import datasets

    return datasets.load_dataset(*path, **options)


def _mmlu_pro() -> Iterator[Fields]:
    revision = "b189ec765aa7ed75c8acfea42df31fdae71f97be"
    for row in _load("TIGER-Lab/MMLU-Pro", split="test", revision=revision):
        yield row | {"id": row["question_id"]}


def _omni_math(easiest: float) -> Iterator[Fields]:
    for number, row in enumerate(_load("json", data_files=_OMNI_MATH, split="train")):
        if float(row["difficulty"]) >= easiest and str(row["answer"]).strip():
            yield {"id": number, "question": row["problem"], "answer": row["answer"]}


def _supergpqa(hard_only: bool) -> Iterator[Fields]:
    revision = "4430d4458112c7d4497fdcf94d7cc223313d6acf"
    for row in _load("m-a-p/SuperGPQA", split="train", revision=revision):
        if len(row["options"]) >= 2 and (row["difficulty"] == "hard" or not hard_only):
            yield row | {"id": row["uuid"], "answer": row["answer_letter"]}


def _triviaqa() -> Iterator[Fields]:
    revision = "0f7faf33a3908546c6fd5b73a660e0f8ff173c2f"
    rows = _load("mandarjoshi/trivia_qa", "rc.nocontext", split="validation", revision=revision)
    # A question is listed once for each kind of evidence that it has.
    for name, row in {row["question_id"]: row for row in rows}.items():
        key = {"answer": row["answer"]["value"], "aliases": row["answer"]["aliases"]}
        yield {"id": name, "question": row["question"], **key}


NAMED_SETS = {
    "mmlu-pro": NamedSet("choice", _mmlu_pro),
    "omni-math": NamedSet("math", partial(_omni_math, 0)),
    "omni-math-hard": NamedSet("math", partial(_omni_math, _HARD_MATHS_FROM)),
    "supergpqa": NamedSet("choice", partial(_supergpqa, False)),
    "supergpqa-hard": NamedSet("choice", partial(_supergpqa, True)),
    "triviaqa": NamedSet("short", _triviaqa),
}


@dataclass(frozen=True)
class Question:
    """One question, with what is needed to ask and to grade it."""

    id: str
    text: str
    grader: str  # UNGRADED for an open question with no answer
    answer: str | None  # a letter, if there are options
    options: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    context: str = ""  # a passage that the model is shown before the question
    # The whole chat, in which the user's last message is blank and stands for the question.
    turns: tuple[Message, ...] = field(default=ONE_QUESTION, hash=False)
    template_options: Mapping[str, object] = field(default_factory=dict, hash=False)  # tools too

    def is_wrong(self, response: str) -> bool | None:
        """None with no answer, or if the grader cannot tell. `response` follows any thinking."""
        if self.answer is None:
            return None
        keys = (self.answer, *self.aliases)
        right = grade_for(self.grader, response, keys, self.options, self.text)
        return None if right is None else not right


def read_questions(
    source: str,
    grader: str = "auto",
    limit: int | None = None,
    on_unused: Callable[[list[str]], object] = lambda columns: None,
    keys: bool = True,
) -> list[Question]:
    """Every row is checked, and then `limit` of them are taken.

    Args:
        source: A file, or one of `NAMED_SETS`.
        grader: One of `GRADERS`, or "auto" to choose by the answers.
        limit: The size of a fixed random sample. A smaller one is part of a larger.
        on_unused: Is told the columns that a file fills and that are not read, if there are any.
        keys: Whether to read the right answers, if the file has them.
    """
    if source.lower() in NAMED_SETS:
        require_extra("eval", "datasets")
        named = NAMED_SETS[source.lower()]
        rows = [Row(Place(source, n, "row"), fields) for n, fields in enumerate(named.load(), 1)]
        grader = named.grader if grader == "auto" else grader
    elif Path(source).exists():
        rows = read_log(Path(source), (*PROMPT_COLUMNS, "answer"))
    else:
        raise ValueError(f"{source} is neither a file nor one of {', '.join(NAMED_SETS)}.")

    numbered = not any(row.has("id") for row in rows)
    keyed = keys and _have_answers(rows, grader)
    otherwise = grader if keyed else UNGRADED
    if otherwise == "auto":
        otherwise = _open_grader(rows)
    some_have_options = any(map(_has_options, rows))
    questions: dict[str, Question] = {}
    places: dict[str, Place] = {}
    read: list[tuple[Row, set[str]]] = []
    for number, row in enumerate(rows, 1):
        name = str(number) if numbered else row.text("id")
        if name in places:
            row.refuse(f"the id {name!r:.60} is also on {places[name].unit} {places[name].number}")
        places[name] = row.place
        is_choice = grader == "auto" and (
            _has_options(row) or (keyed and some_have_options and _is_letter(row.text("answer")))
        )
        conversation = conversation_in(row)
        question = _question(name, row, conversation, "choice" if is_choice else otherwise, keyed)
        questions[name] = question
        read.append((row, {*conversation.columns, *_graded_columns(row, question)}))
    if source.lower() not in NAMED_SETS and (unused := unused_columns(read)):
        on_unused(unused)
    # By a digest of the id, which gives the same sample in any order of rows, on any Python.
    order = sorted(questions, key=lambda name: hashlib.sha256(ascii(name).encode()).digest())
    return [questions[name] for name in order[:limit]]


def digest_of(questions: Sequence[Question]) -> str:
    """It changes if any question does."""
    return digest(list(map(_digested, questions)), {})


def _digested(question: Question) -> list[object]:
    """Stored runs hold the digest, so a question with no tools or options keeps this layout."""
    q, asked = question, question_index(question.turns)
    earlier = [(turn["role"], turn["content"]) for turn in q.turns[:asked]]
    fields: list[object] = [q.id, q.text, q.grader, q.answer, q.options, q.aliases, q.context]
    has_tool_turns = asked != len(q.turns) - 1 or any("tool_calls" in turn for turn in q.turns)
    if has_tool_turns or q.template_options:
        return [*fields, q.turns, q.template_options]
    return [*fields, earlier]


def _have_answers(rows: Sequence[Row], grader: str) -> bool:
    """Raises where a file seems meant to have them, or a long run would go ungraded."""
    if any(row.has("answer") for row in rows):
        return True
    for row in rows:
        for name in filter(row.has, row.fields):
            if _MAY_BE_ANSWERS.search(name):
                row.refuse(f'"answer" is missing; rename {name!r:.60} if it is that, or remove it')
    if grader != "auto":
        rows[0].refuse(f'"answer" is missing, so there is nothing for --grader {grader} to do')
    return False


def _open_grader(rows: Sequence[Row]) -> str:
    """The grader for the rows that have no options."""
    answers = [row.text("answer") for row in rows if not _has_options(row)]
    if all(answer.isupper() and _is_letter(answer) for answer in answers):
        return "choice"  # so that the options are asked for
    maths = sum(map(looks_like_maths, answers))
    has_aliases = any(row.has("aliases") and row.texts("aliases") for row in rows)
    return "math" if maths > len(answers) / 2 and not has_aliases else "short"


def _is_letter(answer: str) -> bool:
    return re.fullmatch(r"\(?[A-Ja-j][.)]?", answer) is not None


def _has_options(row: Row) -> bool:
    listed = any(row.has(name) and row.fields[name] != [] for name in ("options", "choices"))
    return listed or bool(_option_columns(row))


def _option_columns(row: Row) -> list[str]:
    """The fields such as "a" or "option_a", from the first to the last that is filled."""
    prefix = next((p for p in _OPTION_PREFIXES if row.fields.keys() >= {p + "a", p + "b"}), None)
    names = [] if prefix is None else [prefix + letter for letter in LETTERS.lower()]
    while names and not row.has(names[-1]):
        names.pop()
    return names


def _question(name: str, row: Row, chat: Conversation, grader: str, keyed: bool) -> Question:
    asked = partial(
        Question,
        name,
        _asked(row, chat),
        grader,
        context=chat.context,
        turns=chat.turns,
        template_options=chat.options,
    )
    if not keyed:
        options = _options(row) if grader == "choice" else []
        if len(options) > len(LETTERS):
            row.refuse(f"it has {len(options)} options, and the limit is {len(LETTERS)}")
        return asked(None, tuple(options))
    answer = row.text("answer")
    if grader == "math" and row.decimal_comma and re.fullmatch(r"-?[\d.]+,\d+", answer):
        row.refuse(f"the comma in {answer!r:.60} may mark decimals or thousands; write 1234.5")
    if grader != "choice":
        aliases = filter(None, row.texts("aliases")) if row.has("aliases") else ()
        return asked(answer, aliases=tuple(aliases))
    options = _options(row)
    try:  # a cell does not show whether a number is a position or an option's text
        is_small = answer.isdecimal() and len(answer) < 3
        letter = letter_of(int(answer) if is_small else answer, options)
    except ValueError as error:
        row.refuse(str(error).rstrip("."))
    return asked(letter, tuple(options))


def _options(row: Row) -> list[str]:
    if columns := _option_columns(row):
        return [row.text(column) for column in columns]
    return row.texts(_listed_options(row))


def _listed_options(row: Row) -> str:
    return "choices" if "choices" in row.fields else "options"


def _asked(row: Row, chat: Conversation) -> str:
    """The question's text. It is trimmed, unless the row is from a log of what was sent."""
    # A chat that ends with an answer may be whole, or may be waiting for a "question" column.
    has_texts = any(map(row.has, ("question", "prompt", "response")))
    is_in_doubt = chat.closing is not None and not has_texts
    awaits_answer = chat.turns[-1]["role"] not in ("assistant", *INSTRUCTING_ROLES)
    if is_in_doubt or not awaits_answer or not chat.question.strip():
        row.refuse('"messages" must end with the user\'s question, or "question" must give it')
    return chat.question if has_response(row) else chat.question.strip()


def _graded_columns(row: Row, question: Question) -> list[str]:
    """The columns that were read beside those of the conversation."""
    columns = ["id"]
    if question.options:
        columns += _option_columns(row) or [_listed_options(row)]
    if question.answer is not None:
        columns += ["answer"] if question.options else ["answer", "aliases"]
    return columns


class Chat(list[Message]):
    """The messages that ask a question, with the `options` that its row has for the template."""

    def __init__(self, messages: Iterable[Message], options: Mapping[str, object]) -> None:
        super().__init__(messages)
        self.options = options

    def __repr__(self) -> str:
        return f"Chat({list(self)!r}, {self.options!r})"


def chat_for(question: Question, instruction: str | None, system: str | None) -> Chat:
    """The user's last message has the instruction, any context, the question and its options.

    The instruction is by default the grader's.
    """
    instruction = INSTRUCTIONS[question.grader] if instruction is None else instruction
    lead = "\n\n".join(filter(None, (instruction, question.context)))
    options = [
        f"\n({letter}) {text}" for letter, text in zip(LETTERS, question.options, strict=False)
    ]
    messages = with_question(question.turns, lead, question.text + "".join(options))
    if system is not None:
        if any(message["role"] == "system" for message in messages):
            raise ValueError(f"Question {question.id} has a system message, and so does --system.")
        messages.insert(0, {"role": "system", "content": system})
    return Chat(messages, question.template_options)


def _template_options(chat: Sequence[Message], common: Mapping[str, object]) -> Fields:
    """The options of the whole run, and then those of the chat's own row, with any "tools"."""
    own = chat.options if isinstance(chat, Chat) else {}
    for name in own.keys() & common.keys():
        if own[name] != common[name]:
            raise ValueError(
                f"A question sets {name!r:.60} to {own[name]!r:.60}, and --chat-template-kwargs "
                f"sets it to {common[name]!r:.60}. Remove one of them."
            )
    return {**common, **own}


def request_fields(chat: Sequence[Message], common: Mapping[str, object]) -> Fields:
    """The fields of a chat completion request that ask `chat`, under the run's template options."""
    options = _template_options(chat, common)
    fields: Fields = {"messages": with_arguments_as_text(chat)}
    if "tools" in options and "tools" not in common:
        fields["tools"] = options.pop("tools")
    if options:
        fields["chat_template_kwargs"] = options
    return fields


@dataclass(frozen=True)
class Prompter:
    """`prompt_format`, with {system} and {question} in it, stands in for the chat template."""

    tokenizer: PreTrainedTokenizerBase
    today: datetime.date  # templates that print the date must not change when a run resumes
    chat_template_kwargs: Mapping[str, object] = field(default_factory=dict)
    prompt_format: str | None = None
    _notices: set[str] = field(default_factory=set, init=False, compare=False)

    def ids(self, chat: Sequence[Message]) -> list[int]:
        """The prompt for the answer that follows `chat`."""
        if self.prompt_format is not None:
            return text_ids(self.tokenizer, formatted(self.prompt_format, chat))
        if not can_chat(self.tokenizer):
            raise ValueError(
                "The tokenizer has no chat template; give a --prompt-format, "
                'such as "Q: {question} A:".'
            )
        options = _template_options(chat, self.chat_template_kwargs)
        if not has_built_in_template(self.tokenizer):
            options["chat_template"] = self._dated_template(options.get("tools"))
        templated = TemplatedChat(self.tokenizer, chat, options)
        if templated.ignores_tools and _NO_TOOLS not in self._notices:
            self._notices.add(_NO_TOOLS)
            print(_NO_TOOLS, file=sys.stderr)
        return templated.ids

    def _dated_template(self, tools: object) -> str:
        if isinstance(self.tokenizer.chat_template, dict):  # one of them may be for tools
            template = self.tokenizer.get_chat_template(tools=tools)
        else:
            template = self.tokenizer.get_chat_template()
        return _DATE.sub(lambda call: repr(self.today.strftime(call[2])), template)


def formatted(prompt_format: str, chat: Sequence[Message]) -> str:
    """The text that `prompt_format` makes of a chat."""
    *before, question = chat
    if [message["role"] for message in before] not in ([], ["system"]):
        raise ValueError("--prompt-format has no place for the earlier turns of a question's chat.")
    if options := _template_options(chat, {}):
        raise ValueError(f"--prompt-format has no place for a question's {next(iter(options))!r}.")
    if before and "{system}" not in prompt_format:
        raise ValueError(
            "--prompt-format needs {system} in it, or the system prompt would be lost."
        )
    texts = {"system": before[0]["content"] if before else "", "question": question["content"]}
    return re.sub(r"\{(system|question)\}", lambda field: texts[field[1]], prompt_format)
