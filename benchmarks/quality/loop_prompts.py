"""Requests that draw long answers from a small model: structured ones, lists, prose and sums.

The two splits share no subject.
"""

from __future__ import annotations

import itertools

SUBJECTS = {
    "tuning": [
        *("cities", "fruits", "planets", "novels", "dog breeds", "rivers", "laptops", "painters"),
        *("sports", "spices", "employees", "films", "trees", "cars", "songs", "hotels"),
    ],
    "held-out": [
        *("countries", "vegetables", "metals", "poems", "birds", "mountains", "phones"),
        *("composers", "board games", "cheeses", "students", "museums", "flowers", "trains"),
        *("languages", "restaurants", "islands", "inventions", "fish", "bridges", "teas", "kings"),
    ],
}
REQUESTS = {
    "json": "Write a JSON array of eight {}. Each object has a name, a type and a year.",
    "json-ids": "Return JSON only: a list of ten {}, each with an id and a name.",
    "yaml": "Write a YAML list of eight {}, each with a name and a country.",
    "csv": "Write a CSV file of ten {}, with the columns name, size and price.",
    "table": "Make a Markdown table of eight {}, with three columns.",
    "code": "Write a Python class that stores {}, with methods to add, remove, find and count.",
    "calls": 'Look up five {}. Reply with one call a line, like search(query="...", limit=3).',
    "list": "List 30 {}.",
    "facts": "Give me twenty facts about {}.",
    "story": "Tell a long story about {}.",
    "history": "What is the history of {}? Think step by step.",
    "sum": "I have 17 {0}, sell a third and buy twice as many {0}. How many are left? Explain.",
    "french": "Explique en français ce que tu sais sur ceci : {}.",
}


def prompts(split: str) -> dict[str, str]:
    """Name -> the text of a request."""
    pairs = itertools.product(REQUESTS, SUBJECTS[split])
    return {f"{kind}/{subject}": REQUESTS[kind].format(subject) for kind, subject in pairs}
