// The card of the selection, with its details, its numbers and its edits.
import { heatMap, histogram } from "./charts.js";
import { Completion } from "./completion.js";
import { button, element, fillIfChanged, labelled } from "./dom.js";

export class Card {
  #act;
  #link;
  #close;
  #showSidebar;
  #card = null;
  #parts = {};

  constructor(act, link, close, showSidebar) {
    [this.#act, this.#link, this.#close, this.#showSidebar] = [act, link, close, showSidebar];
    // Each part is redrawn alone, so that a field or a slider keeps the focus while the rest changes.
    const part = (name, children = [], tag = "div") => (this.#parts[name] = element(tag, name, children));
    const numbers = part(
      "numbers",
      ["subjects", "facts", "spread", "axes", "map", "notes"].map((name) => part(name)),
    );
    const editing = part("editing", [part("edits"), part("form", [], "form"), part("outcome")]);
    const content = part("content", [part("details"), part("pagers"), numbers, editing]);
    this.root = element("div", "card", [part("top"), part("tabs"), content, part("links")], { hidden: true });
    this.#parts.tabs.role = "tablist";
    this.#parts.form.oninput = () => this.#sendForm(false);
    this.#parts.form.onsubmit = (event) => {
      event.preventDefault();
      this.#sendForm(true);
    };
  }

  // It is also open while it makes way for Netron's panel.
  get isOpen() {
    return Boolean(this.#card);
  }

  show(card) {
    const isNew = card?.number !== this.#card?.number;
    this.#card = card;
    if (this.root.contains(document.activeElement) && !card)
      this.root.closest(".nbv-viewer").focus({ preventScroll: true });
    if (isNew || !card) this.root.hidden = !card;
    if (!card) return;
    const { title, name, tabs, tab, html, attributes, links, boxes } = card;
    if (isNew) this.#parts.content.scrollTop = 0;
    this.#draw("top", [title, name], () => [
      element("b", "what", [title]),
      element("span", "doing", [name], { title: name }),
      button("close", ["×"], this.#close, { ariaLabel: "Close" }),
    ]);
    const drawTab = (one) =>
      button("tab", [one], () => this.#send({ tab: one }), { role: "tab", ariaSelected: String(one === tab) });
    this.#draw("tabs", tabs && [tabs, tab], () => tabs.map(drawTab));
    this.#draw("details", html, () => [...element("div", "html", [], { innerHTML: html }).children]); // escaped by nbtools.render
    this.#draw("pagers", attributes, () => attributes.flatMap((attribute) => this.#drawPager(attribute)));
    const sidebar = () => button("link", ["Netron's panel"], () => this.#showSidebar(this.#card));
    this.#draw("links", [links, boxes.length], () => [...links.map(this.#link), boxes.length === 1 && sidebar()]);
    this.#parts.numbers.hidden = tab !== "Numbers";
    this.#parts.editing.hidden = tab !== "Edit";
    this.#showNumbers(card.numbers, isNew);
    this.#showEditing(card.editing ?? {});
  }

  #draw(part, content, draw) {
    fillIfChanged(this.#parts[part], content, draw);
  }

  #send(action) {
    this.#act({ card: this.#card.number, ...action });
  }

  #drawPager({ name, text, number, count }) {
    const onchange = ({ target }) =>
      target.checkValidity() && this.#send({ attribute: name, page: Number(target.value) - 1 });
    const page = element("input", "input", [], { type: "number", min: 1, max: count, value: number + 1, onchange });
    page.ariaLabel = `Page of ${name}`;
    const line = element("div", "inline", [element("b", "what", [name]), "page", page, `of ${count}`]);
    return [line, element("pre", "code", [text])];
  }

  // While the next numbers are fetched, only the controls stay: numbers of another step or slice would mislead.
  #showNumbers(numbers, isNew) {
    const { subjects, facts, histogram: bars, heatMap: map, notes = [], problem } = numbers ?? {};
    const { content, numbers: whole } = this.#parts;
    whole.style.minHeight = numbers || isNew ? "" : `${Math.min(whole.offsetHeight, content.scrollHeight) - 12}px`;
    if (numbers || isNew) {
      this.#draw("subjects", subjects?.length > 1 && subjects, () => [this.#drawSubjects(subjects)]);
      this.#showAxes(map?.axes ?? []);
    }
    const drawFact = ([label, text, alarms]) => {
      const fact = element("span", alarms ? "alarm" : "fact", [text], { title: text });
      fact.classList.toggle("nbv-elements", label === "Elements");
      return [element("span", "note", [label]), fact];
    };
    this.#draw("facts", facts, () => facts.flatMap(drawFact));
    this.#draw("spread", bars, () => [histogram(bars)]);
    this.#draw("map", map, () => [heatMap(map)]);
    const lines = numbers ? [...notes, problem] : ["Reading the numbers…"];
    this.#draw("notes", lines, () => lines.map((line) => line && element("div", "note", [line])));
  }

  #drawSubjects(subjects) {
    const options = subjects.map(({ role, name, current }) => new Option(`${role}: ${name}`, "", false, current));
    const onchange = ({ target }) => this.#send({ subject: target.selectedIndex });
    return element("div", "field", [element("select", "input", options, { onchange, ariaLabel: "Value" })]);
  }

  #showAxes(axes) {
    const sliders = () => [...this.#parts.axes.querySelectorAll("input")];
    const drawAxis = ({ name, size }) => {
      const onchange = () => this.#send({ index: sliders().map((slider) => Number(slider.value)) });
      const slider = element("input", "slider", [], {
        type: "range",
        min: 0,
        max: size - 1,
        ariaLabel: name,
        onchange,
      });
      slider.oninput = () => (slider.nextSibling.textContent = `${slider.value} (of ${size})`);
      const axis = labelled(name, slider, "inline");
      axis.append(element("span", "at"));
      axis.classList.add("nbv-axis");
      axis.hidden = size < 2;
      return axis;
    };
    const shape = axes.some(({ size }) => size > 1) && axes.map(({ name, size }) => ({ name, size }));
    this.#draw("axes", shape, () => [element("div", "line", shape.map(drawAxis))]);
    sliders().forEach((slider, index) => {
      slider.value = axes[index].at;
      slider.oninput();
    });
  }

  #showEditing({ outdated, edits, form, texts, code, obstacle, refusal }) {
    const follow = () => [
      element("div", "note", [
        "The session has changed since this view was made, and only its current graph can be edited.",
      ]),
      button("link", ["Show the current graph"], () => this.#act({ follow: true })),
    ];
    this.#draw("edits", outdated || edits, outdated ? follow : () => this.#drawEdits(edits));
    this.#draw("form", form && [this.#card.number, edits], () => [
      element("div", "note", [form.help]),
      ...form.fields.map((field) => this.#drawField(field, texts[field.name])),
      element("pre", "code"),
      element("div", "line", [element("button", "primary", ["Preview"]), element("span", "note")]),
    ]);
    if (form) {
      this.#parts.form.querySelector(".nbv-code").textContent = code;
      this.#parts.form.lastChild.lastChild.textContent = refusal ? "" : obstacle;
    }
    this.#draw("outcome", refusal, () => [element("div", "bad", [refusal], { role: "alert" })]);
    if (refusal) this.#parts.content.scrollTop = this.#parts.content.scrollHeight;
  }

  // A button for each kind of edit, and a menu if there are several of the open kind.
  #drawEdits(edits) {
    if (!edits.length)
      return [element("div", "note", ["No edit fits here. Nodes, values and single modules have edits."])];
    const open = edits.find(({ current }) => current)?.kind;
    const chips = [...new Set(edits.map(({ kind }) => kind))].map((kind) => {
      const pick = () => this.#send({ edit: edits.findIndex((edit) => edit.kind === kind) });
      return button("link", [kind], pick, { ariaCurrent: String(kind === open) });
    });
    const options = edits.flatMap(({ kind, title, current }, at) =>
      kind === open ? [new Option(title, at, false, current)] : [],
    );
    const onchange = ({ target }) => this.#send({ edit: Number(target.value) });
    return [
      element("div", "chips", chips),
      options.length > 1 && element("select", "input", options, { onchange, ariaLabel: open }),
    ];
  }

  #drawField({ name, label, placeholder, choices, completes }, value) {
    if (choices.length) {
      const options = choices.map((choice) => new Option(choice, choice, false, choice === value));
      return labelled(label, element("select", "input", options, { name, ariaLabel: label }));
    }
    const input = element("input", "input", [], {
      name,
      value,
      placeholder,
      ariaLabel: label,
      spellcheck: false,
      autocomplete: "off",
    });
    if (!completes.length) return labelled(label, input);
    const pick = (match) => {
      if (match) input.value = match.name;
      this.#sendForm(false);
    };
    const completion = new Completion(input, (complete) => this.#act({ complete, field: name }), pick);
    return element("div", "field", [element("span", "note", [label]), completion.root]);
  }

  #sendForm(preview) {
    this.#send({ texts: Object.fromEntries(new FormData(this.#parts.form)), preview });
  }
}
