"""An answer in the terminal as it is decoded, shaded by each token's doubt."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from ..core.lens import StreamedToken
from ..core.scorer import Scorer
from ..core.trace import Trace
from .captions import (
    COLOURS,
    LISTED,
    Shading,
    answer_shares,
    doubtful_parts,
    headline,
    kind_line,
    printable,
    score_line,
    sources_line,
    standing_line,
    warnings_about,
    where_shares_are,
)

_BAR = 40
_REVERSED = 0.7  # the least shade that is shown so
_PLAIN_HUE = 1  # of `COLOURS`, where the kinds are not shown
_BASIC = ("bright_blue", "yellow", "red", "magenta", "cyan", "green", "bright_black", "blue")
_TAG_TOKENS = 8  # an opening tag and the white space around it never take more


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # which the command answers with the usual status


class LiveAnswer:
    """A pipe gets the answer's plain text, and `NO_COLOR` drops the colours.

    If it is `full`, a token's hue is its leading kind, and the kinds' shares follow the answer.
    """

    def __init__(self, scorer: Scorer, prompt: list[int], full: bool = False) -> None:
        self._scorer, self._prompt, self._full = scorer, prompt, full
        self._console = _Console(file=sys.stdout)
        self._coloured = self._console.color_system is not None and not self._console.no_color
        drawn = self._coloured and not self._console.options.ascii_only
        self._square, self._block = ("■", "█") if drawn else ("#", "#")
        self._ids: list[int] = []
        self._shading = Shading()
        self._thinking = self._answering = False
        self._line_is_open = False
        self._carriage_return = ""

    def show(self, tokens: Iterable[StreamedToken], by: str | None = None) -> Trace:
        """Prints each token as it comes, and then what its trace says, which it returns.

        `by` is the form of the spans to list.
        """
        if self._coloured and self._full:
            self._write("Leading kind:")
            for kind, name in enumerate(self._scorer.space.names):
                self._write(f"  {self._square} {name}", self._style(kind))
            self._write("\n\n")
        # A token's colour is that of the state that has read it, which is the next step's.
        waiting = None
        for token in tokens:
            if waiting is not None:
                self._token(waiting, list(token.shares.values()))
            waiting = token
        assert waiting is not None and waiting.trace is not None
        if waiting.trace.finish_reason != "stop":
            self._token(waiting, [math.nan])
        self._summary(waiting.trace, by)
        return waiting.trace

    def _token(self, token: StreamedToken, shares: list[float]) -> None:
        self._ids.append(token.token_id)
        thinking = self._scorer.thinking
        undecided = not (self._thinking or self._answering) and len(self._ids) <= _TAG_TOKENS
        if undecided and thinking.find(self._prompt, self._ids).opened:
            self._thinking = True
            self._heading("thinking")
        # A Windows line end may be split over two tokens.
        text = self._carriage_return + (token.text or "")
        self._carriage_return = "\r" if text.endswith("\r") and token.trace is None else ""
        text = text.removesuffix(self._carriage_return)
        kind = None if math.isnan(shares[0]) else shares.index(max(shares))
        kind = kind if self._full else _PLAIN_HUE
        shade = self._shading.next(token.text or "", token.doubt)
        self._write(text, self._shaded(kind, shade) + Style(italic=self._thinking))
        if not self._answering and thinking.just_ended(self._prompt, self._ids):
            self._thinking, self._answering = False, True
            self._heading("answer")

    def _summary(self, trace: Trace, by: str | None) -> None:
        parts = doubtful_parts(trace, by)
        self._write(f"\n\n{headline(trace, parts)}\n", Style(bold=self._coloured))
        for part in parts[:LISTED]:
            self._write(f"  Check: {part.label}\n")
        for line in filter(None, (kind_line(trace), *warnings_about(trace))):
            self._write(f"{line}\n")
        if trace.finish_reason == "length":
            self._write("--max-new-tokens allows more.\n")
        score = score_line(trace) if self._full else ""
        for line in filter(None, (sources_line(trace), standing_line(trace), score)):
            self._write(f"{line}\n", Style(dim=self._coloured))
        if self._full or trace.dominant:
            self._shares(trace)

    def _shares(self, trace: Trace) -> None:
        self._write(f"Shares, {where_shares_are(trace)}:\n")
        width = max(map(len, trace.names))
        for kind, (name, share) in enumerate(answer_shares(trace).items()):
            self._write(f"  {name:<{width}}  {share:4.0%}  ")
            length = 0 if math.isnan(share) else round(share * _BAR)
            self._write(self._block * length, self._style(kind))
            self._write("\n")

    def _heading(self, title: str) -> None:
        if self._console.is_terminal:
            self._write("\n" if self._line_is_open else "")
            self._console.rule(title, style="dim", align="left")

    def _shaded(self, kind: int | None, shade: float) -> Style:
        """In steps, since a tint would have to know the terminal's background."""
        if not shade or not self._coloured:
            return Style()
        return self._style(kind) + (Style(reverse=True) if shade >= _REVERSED else Style(bold=True))

    def _style(self, kind: int | None) -> Style:
        if kind is None or not self._coloured:
            return Style()
        lap, place = divmod(kind, len(COLOURS))
        # With 16 colours, the nearest ones would not be distinct.
        basic = self._console.color_system in ("standard", "windows")
        colour = _BASIC[place] if basic else COLOURS[place]
        return Style(color=colour, underline=lap % 2 == 1, overline=lap >= 2)

    def _write(self, text: str, style: Style | None = None) -> None:
        """As segments, so that nothing in the text is taken for markup, or wrapped."""
        if text:
            self._console.print(Segments([Segment(printable(text), style)]), end="", crop=False)
            self._line_is_open = not text.endswith("\n")
