// The bar that runs the model on a typed input, and steps through the run.
import { button, element, fillIfChanged, labelled } from "./dom.js";

export class RunBar {
  #act;
  #fields = [];
  #step;

  constructor(act) {
    this.#act = act;
    const onsubmit = (event) => {
      event.preventDefault();
      act({ run: Object.fromEntries(new FormData(this.form)) });
    };
    this.form = element("form", "run", [], { onsubmit, oninput: () => this.#markIfOld() });
    this.steps = element("div", "steps");
    this.old = element("div", "old", [], { hidden: true });
    this.root = element("div", "running", [this.form, this.old, this.steps]);
  }

  show(fields, step) {
    [this.#fields, this.#step] = [fields ?? [], step];
    const drawRunField = (field) => drawField({ ...field, value: this.#getRunText(field) });
    fillIfChanged(this.form, fields, () => [...fields.map(drawRunField), element("button", "primary", ["Run"])]);
    fillIfChanged(this.steps, step, () => this.#drawStep(step));
    this.#markIfOld();
  }

  // What a field held for the run on display. A run that was not typed here counts as one of the fields' first values.
  #getRunText({ name, value }) {
    return this.#step?.texts?.[name] ?? value;
  }

  #markIfOld() {
    const typed = new FormData(this.form);
    const isEdited = (field) => typed.has(field.name) && typed.get(field.name) !== this.#getRunText(field);
    const changes = this.#fields.filter(isEdited).map(({ label }) => label);
    if (this.#step?.hasOldOptions) changes.push("the runtime options");
    this.old.hidden = !this.#step || !changes.length;
    this.old.textContent = this.old.hidden
      ? ""
      : `Old: the numbers and the overlay are from the run below. Changed since: ${changes.join(", ")}. Click Run.`;
    this.root.closest(".nbv-viewer")?.classList.toggle("nbv-outdated", !this.old.hidden);
  }

  #drawStep({ number, count, label, source, origin, tokens, fresh, cache }) {
    const move = (sign, ariaLabel, to) =>
      button("link", [sign], () => this.#act({ step: to }), {
        ariaLabel,
        title: ariaLabel,
        disabled: to < 0 || to >= count,
      });
    const position = element("b", "position", [label, element("span", "note", [` (${number + 1} of ${count})`])]);
    const stepper = [move("◀", "Previous step", number - 1), position, move("▶", "Next step", number + 1)];
    const chips = tokens.map((token, index) =>
      element("span", index < tokens.length - fresh ? "token" : "fresh", [token]),
    );
    const meter = cache && element("progress", "meter", [], { max: cache.capacity, value: cache.length });
    return [
      count > 1 && element("span", "stepper", stepper),
      element("span", "tokens", chips.length ? chips : [element("span", "note", [`Ran on ${source}`])], {
        title: source,
      }),
      cache && element("span", "cache", [meter, cache.text]),
      origin && element("span", "note", [origin]),
    ];
  }
}

function drawField({ name, label, value, placeholder }) {
  const input = element("input", "input", [], { name, value, placeholder, spellcheck: false, autocomplete: "off" });
  const field = labelled(label, input, "inline");
  field.dataset.field = name;
  return field;
}
