// The bar that runs the model on a typed input, and steps through the run.
import { button, element, fillIfChanged, labelled } from "./dom.js";

export class RunBar {
  #act;

  constructor(act) {
    this.#act = act;
    const onsubmit = (event) => {
      event.preventDefault();
      act({ run: Object.fromEntries(new FormData(this.form)) });
    };
    this.form = element("form", "run", [], { onsubmit });
    this.steps = element("div", "steps");
    this.root = element("div", "running", [this.form, this.steps]);
  }

  show(fields, step) {
    fillIfChanged(this.form, fields, () => [...fields.map(drawField), element("button", "primary", ["Run"])]);
    fillIfChanged(this.steps, step, () => this.#drawStep(step));
  }

  #drawStep({ number, count, label, source, tokens, fresh, cache }) {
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
    ];
  }
}

function drawField({ name, label, value, placeholder }) {
  const input = element("input", "input", [], { name, value, placeholder, spellcheck: false, autocomplete: "off" });
  const field = labelled(label, input, "inline");
  field.dataset.field = name;
  return field;
}
