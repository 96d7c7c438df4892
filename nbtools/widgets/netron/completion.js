// A text field with a list of matches from Python: the search box, and each field that takes a name.
import { scrollWithin } from "../scrolling.js";
import { element } from "./dom.js";

const TYPING_PAUSE_MS = 60;

export class Completion {
  #ask;
  #pick;
  #matches = [];
  #active = -1;
  #timer;

  // `ask(text)` resolves to `{ matches, more }`. `pick(match, text)` gets no match if Enter came before the answer.
  constructor(input, ask, pick) {
    this.#ask = ask;
    this.#pick = pick;
    this.input = input;
    const id = `nbv-${crypto.getRandomValues(new Uint32Array(2)).join("-")}`;
    this.list = element("div", "matches", [], { role: "listbox", hidden: true, id });
    this.root = element("span", "completion", [input, this.list]);
    Object.assign(input, { autocomplete: "off", spellcheck: false, ariaAutoComplete: "list" });
    input.setAttribute("aria-controls", id);
    input.addEventListener("input", () => this.#update());
    input.addEventListener("click", () => this.#update());
    input.addEventListener("blur", () => this.#close());
    input.addEventListener("keydown", (event) => this.#press(event));
    this.list.addEventListener("mousedown", (event) => event.preventDefault()); // keeps the focus in the field
  }

  #update() {
    clearTimeout(this.#timer);
    this.#matches = [];
    const timer = setTimeout(async () => {
      const text = this.input.value;
      const answer = await this.#ask(text);
      if (timer === this.#timer) this.#open(text, answer);
    }, TYPING_PAUSE_MS);
    this.#timer = timer;
  }

  #open(text, { matches, more }) {
    if (!matches.length && !text.trim()) return this.#close();
    this.#matches = matches;
    const options = matches.map((match, index) => {
      const parts = [element("span", "kind", [match.kind]), emphasize(match.name, text.trim())];
      const properties = { role: "option", id: `${this.list.id}-${index}`, onclick: () => this.#choose(match, text) };
      return element("div", "match", [...parts, element("span", "note", [match.note])], properties);
    });
    const rest = matches.length ? more && `and ${more.toLocaleString("en")} more` : "No match";
    this.list.replaceChildren(...options, ...(rest ? [element("div", "rest", [rest])] : []));
    this.list.hidden = false;
    this.#activate(0);
  }

  #close() {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    this.#matches = [];
    this.list.hidden = true;
    this.input.removeAttribute("aria-activedescendant");
  }

  #activate(index) {
    this.#active = index;
    this.list.querySelectorAll("[role=option]").forEach((option, position) => {
      option.ariaSelected = String(position === index);
      if (position !== index) return;
      this.input.setAttribute("aria-activedescendant", option.id);
      scrollWithin(this.list, option);
    });
  }

  #choose(match, text) {
    this.#close();
    this.#pick(match, text);
  }

  #press(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const count = this.#matches.length;
    if (step) {
      event.preventDefault();
      count ? this.#activate((this.#active + step + count) % count) : this.#update();
    } else if (event.key === "Enter" && !event.isComposing) {
      if (count) event.preventDefault();
      this.#choose(this.#matches[this.#active], this.input.value);
    } else if (event.key === "Escape" && !this.list.hidden) {
      event.preventDefault();
      event.stopPropagation();
      this.#close();
    }
  }
}

function emphasize(name, text) {
  const start = text ? name.toLowerCase().indexOf(text.toLowerCase()) : -1;
  const end = start + text.length;
  const pieces =
    start < 0 ? [name] : [name.slice(0, start), element("b", "hit", [name.slice(start, end)]), name.slice(end)];
  return element("span", "name", pieces, { title: name });
}
