"""How a trace of 65,536 tokens opens and responds in headless Chromium."""

import pytest

from tests.support import made_up
from tests.support.chromium import browser, show

__all__ = ["browser", "show"]

_UNTIL_PAINTED = """async (code) => {
  const painted = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  await painted();
  const start = code ? performance.now() : 0;
  const fire = (element, event) => element.dispatchEvent(event);
  const key = (key) => fire(byId("text"), new KeyboardEvent("keydown", { key }));
  ({
    smoothing: () => { byId("smoothing").stepUp(); fire(byId("smoothing"), new Event("input")); },
    "next token": () => key("ArrowRight"),
    "jump to the other end": () => key(tokens.current > 1000 ? "Home" : "End"),
  })[code]?.();
  await painted();
  return performance.now() - start;
}"""


@pytest.mark.browser
def test_a_long_trace(show, benchmark, report):
    html = made_up.long_trace().to_html()
    show(made_up.trace(["a"]).to_html()).close()  # so that the browser's own start is left out
    pages = []

    def open_page():
        pages.append(show(html))
        pages[-1].evaluate(_UNTIL_PAINTED, "")

    benchmark.pedantic(open_page, rounds=3)
    report("MB", len(html) / 1e6)
    report("seconds to open, slowest", benchmark.stats.stats.max, at_most=3)
    for action in ("smoothing", "next token", "jump to the other end"):
        slowest = max(pages[-1].evaluate(_UNTIL_PAINTED, action) for _ in range(6))
        report(f"ms for {action}, slowest", slowest, at_most=200)
