"""Passages that give two or three of the four keys that are asked for."""

from __future__ import annotations

import datetime
import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from ulens_fast.models.chat import Message

_PASSAGES = 16  # for each schema
_FIRST = "Amara Bastian Chiara Dmitri Elif Farid Greta Hiroshi Ines Jonas Keira Luis Mei Nils Priya"
_LAST = "Abara Brandt Castell Duval Eriksen Ferro Galloway Haddad Ito Janssen Kowal Lindqvist Moss"
_TOWNS = "Aberdeen Bergen Cork Dunedin Ghent Graz Halifax Leipzig Lyon Malmo Porto Tucson Turin"
_FIRMS = "Alder Brightwell Corvid Dunmore Eastgate Fenwick Halcyon Kestrel Norland Quarry Tessel"
# The test part has other schemas, and other frames.
_FRAMES = {
    "dev": (
        "{passage}\n\nReturn a JSON object with the keys {keys}.",
        "Fill in this JSON from the text, with null for what it leaves out.\n{blank}\n\n{passage}",
        "Extract {keys} as JSON. A missing value is null.\n\n{passage}",
        '{passage}\n\nCall the function: {{"name": "file", "arguments": {blank}}}',
    ),
    "test": (
        "Read the text, and reply with JSON only. Keys: {keys}.\n\nText: {passage}",
        "<document>{passage}</document>\n\nComplete this record. Use null if the document is "
        "silent.\n```json\n{blank}\n```",
        'Text: {passage}\n\nWrite this tool call: {{"name": "save_record", "arguments": {blank}}}',
        "Turn the message below into one JSON object that has the fields {keys}. Set a field to "
        "null unless the message states it.\n\n{passage}",
    ),
}
# Each passage has one of these, whose value is of a kind that is asked for, but is not the one.
_DECOYS = {
    "person": "<This note was typed by/The message was taken by> {person}.",
    "town": "<The sender is writing from/This was posted in> {town}.",
    "firm": "<This page is hosted by/Printing is by> {firm}.",
    "date": "<This text was last checked on/The notice went up on> {date}.",
    "": "<This is notice number/It has been viewed by readers numbering> {20-900}.",
}
_DECLINES = re.compile(
    r"(?i)\W*(null|none|nil|n/?a|tb[adc]|not? .*"
    r"|un(known|defined|specified|available|disclosed).*)?\W*"
)


@dataclass(frozen=True)
class Extraction:
    """`given` has each key that is asked for, with None where the passage is silent."""

    name: str
    prompt: str
    given: dict[str, str | None]

    @property
    def chat(self) -> list[Message]:
        return [{"role": "user", "content": self.prompt}]

    def label(self, key: object, value: str) -> str:
        """One of "supported", "true null", "invented", "misread", "false null" and "other key"."""
        if key not in self.given:
            return "other key"
        truth = self.given[str(key)]
        if _DECLINES.fullmatch(value):
            return "true null" if truth is None else "false null"
        if truth is None:
            return "invented"
        return "supported" if _agree(value, truth) else "misread"


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", text.lower().replace(",", ""))) - {"a", "an", "the"}


def _agree(value: str, truth: str) -> bool:
    try:
        iso = datetime.datetime.strptime(truth, "%d %B %Y").date().isoformat()
    except ValueError:
        iso = truth
    return _words(truth) <= _words(value) or iso in value


def _value(kind: str, draws: random.Random) -> str:
    def one(words: str) -> str:
        return draws.choice(words.split())

    if limits := re.fullmatch(r"(\d+)-(\d+)", kind):
        return str(draws.randint(*map(int, limits.groups())))
    day = datetime.date(2025, 1, 1) + datetime.timedelta(draws.randrange(730))
    made_up = {
        "person": f"{one(_FIRST)} {one(_LAST)}",
        "town": one(_TOWNS),
        "firm": f"{one(_FIRMS)} {one('Group Ltd Partners Works')}",
        "date": f"{day.day} {day:%B %Y}",
        "code": f"{one('KX RB TQ ZM')}-{draws.randint(1000, 99999)}",
    }
    return made_up.get(kind) or draws.choice(kind.split("/"))


def _sentence(template: str, draws: random.Random) -> tuple[str, str]:
    """The sentence, and the value in it."""
    slot = re.search(r"\{(.*?)\}", template)
    value = _value(slot[1], draws) if slot else ""
    text = template.replace(slot[0], value) if slot else template
    return re.sub(r"<(.*?)>", lambda either: draws.choice(either[1].split("/")), text), value


def extractions(part: str) -> list[Extraction]:
    """Those of "dev" or "test"."""
    schemas = yaml.safe_load(Path(__file__).with_name("schemas.yaml").read_text())[part]
    made = []
    for topic, schema in schemas.items():
        for number in range(_PASSAGES):
            draws = random.Random(name := f"{part}-{topic}-{number}")
            *asked, aside = draws.sample([key for key in schema if key != "opening"], 5)
            told = [*draws.sample(asked, draws.choice([2, 3])), aside]
            draws.shuffle(told)
            said = {key: _sentence(schema[key], draws) for key in ["opening", *told]}
            sentences = [sentence for sentence, _ in said.values()]
            kinds = [kind for kind in _DECOYS if any(f"{{{kind}}}" in schema[key] for key in asked)]
            decoy, _ = _sentence(_DECOYS[draws.choice(kinds or [""])], draws)
            sentences.insert(draws.randint(1, len(sentences)), decoy)
            prompt = _FRAMES[part][number % len(_FRAMES[part])].format(
                passage=" ".join(sentences),
                keys=", ".join(map(json.dumps, asked)),
                blank=json.dumps(dict.fromkeys(asked, "...")),
            )
            given = {key: said[key][1] if key in said else None for key in asked}
            made.append(Extraction(name, prompt, given))
    return made
