"""The process that runs math-verify for maths.py. It imports nothing from this package."""

from __future__ import annotations

import faulthandler
import json
import sys
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sympy import Expr  # type: ignore[import-untyped]


def serve() -> None:
    """Answers each line of [key, result, seconds] with a line of true, false or null."""
    replies, sys.stdout = sys.stdout, sys.stderr  # so that a stray print is not taken for a reply
    try:
        from math_verify import grader

        # Sets, intervals, matrices and equations all compare their parts through this function.
        grader.sympy_numeric_eq = partial(_numbers_equal, grader.sympy_numeric_eq)
        _verify(r"\frac{1}{2}", "x + 1")  # the parser's slow first use is outside the time limit
    except Exception as error:
        print(ascii(error), file=replies, flush=True)
        return
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        key, result, seconds = json.loads(line)
        # This watchdog needs no interpreter lock, so it also ends one endless multiplication.
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            verdict = _verify(key, result)
        except Exception:
            verdict = None
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(verdict), file=replies, flush=True)


def _verify(key: str, result: str) -> bool | None:
    from math_verify import LatexExtractionConfig, parse, verify

    gold, found = (
        parse(text if "$" in text else f"${text}$", [LatexExtractionConfig()], parsing_timeout=None)
        for text in (key, result)
    )
    if verify(gold, found, timeout_seconds=None, raise_on_error=True):
        return True
    # What it cannot parse comes back as text, and two texts that differ may still be equal.
    is_parsed = all(parsed and not isinstance(parsed[0], str) for parsed in (gold, found))
    return False if is_parsed else None


def _numbers_equal(original: Callable[..., object], a: Expr, b: Expr, *precision: int) -> bool:
    """math-verify rounds to six decimals and drops small differences, so tiny numbers are all 0."""
    from sympy import Float, Rational

    if a.is_Matrix or b.is_Matrix:
        return bool(original(a, b, *precision))
    x, y = (v.xreplace({f: Rational(str(f)) for f in v.atoms(Float)}).doit() for v in (a, b))
    if not (x.is_number and y.is_number and x.is_finite and y.is_finite):
        return False  # math-verify goes on to compare them as symbols
    if (x - y).equals(0):
        return True
    for side, value in ((a, x), (b, y)):
        if side.has(Float) and value.is_Rational and value != 0:
            _, figures, exponent = Decimal(str(value.evalf(40))).normalize().as_tuple()
            # 0.333333 stands for a third. 0.33 does not, nor does 0.000003 for 0.0000031.
            if int(exponent) <= -6 and len(figures) >= 5:
                half_unit = max(Rational(10) ** exponent / 2, abs(value) / 10**15)
                if abs(x - y) <= half_unit:
                    return True
    return False
