// The answer's text. All of it is always there, to be searched and copied, but a passage has an
// element for each token only while it is near the screen.

const PASSAGE_TOKENS = 150;

class Tokens {
  // `dress(index)` gives a token's style.
  constructor(element, trace, dress) {
    Object.assign(this, { element, trace, dress, passages: [], current: 0 });
    this.observer = new IntersectionObserver((entries) => this.follow(entries), {
      root: element,
      rootMargin: "300px",
    });
    element.replaceChildren();
    element.scrollTop = 0;
    const { texts, thinking } = trace;
    element.append(html("h2", {}, thinking ? "Thinking" : "Answer"));
    for (let start = 0, end = 1; end <= texts.length; end++) {
      if (end < texts.length && end !== thinking && !this.breaksAfter(start, end)) continue;
      const box = html("div", start < thinking ? { class: "thinking" } : {}, texts.slice(start, end).join(""));
      box.passage = { box, start, end, split: false, near: false };
      this.passages.push(box.passage);
      this.observer.observe(element.appendChild(box));
      if (end === thinking) element.append(html("h2", {}, "Answer"));
      start = end;
    }
    this.span(0);
  }

  // At a line's end if there is one soon, then at a space, and at last anywhere between characters.
  breaksAfter(start, end) {
    const [last, next] = this.trace.texts.slice(end - 1, end + 1);
    const size = (end - start) / PASSAGE_TOKENS;
    if (size >= 1 && last.endsWith("\n")) return true;
    if (size >= 10 && next.startsWith(" ")) return true;
    return size >= 20 && last !== "" && !last.endsWith("\u200d") && !/^[\p{M}\p{Sk}\u200d]/u.test(next);
  }

  follow(entries) {
    for (const { target, isIntersecting } of entries) target.passage.near = isIntersecting;
    for (const passage of this.passages) {
      if (passage.near) this.split(passage);
      else this.join(passage);
    }
  }

  split(passage) {
    if (passage.split) return;
    passage.split = true;
    const spans = this.trace.texts.slice(passage.start, passage.end).map((text, offset) => {
      const index = passage.start + offset;
      const span = html("span", { "data-token": index, style: this.dress(index) }, text);
      span.tabIndex = index === this.current ? 0 : -1;
      span.classList.toggle("marker", index === this.trace.thinking - 1);
      return span;
    });
    passage.box.replaceChildren(...spans);
  }

  join(passage) {
    const holdsCurrent = passage.start <= this.current && this.current < passage.end;
    if (!passage.split || holdsCurrent || getSelection()?.containsNode(passage.box, true)) return;
    passage.split = false;
    passage.box.replaceChildren(passage.box.textContent);
  }

  span(index) {
    const passage = this.passages.find(({ end }) => index < end);
    this.split(passage);
    return passage.box.children[index - passage.start];
  }

  spanIfShown(index) {
    return this.element.querySelector(`[data-token="${index}"]`);
  }

  // One token at a time is in the tab order.
  makeCurrent(index) {
    this.span(this.current).tabIndex = -1;
    this.current = index;
    this.span(index).tabIndex = 0;
  }

  focus(index, block) {
    const span = this.span(index);
    span.scrollIntoView({ block });
    span.focus({ preventScroll: true });
  }

  redress() {
    for (const span of this.element.querySelectorAll("span")) {
      span.setAttribute("style", this.dress(Number(span.dataset.token)));
    }
  }

  close() {
    this.observer.disconnect();
  }
}
