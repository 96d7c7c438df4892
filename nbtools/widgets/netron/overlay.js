// The overlay's picker, its legend and its table by module.
import { button, element, fillIfChanged, labelled } from "./dom.js";

const COLUMNS = ["name", "nodes", "number"];

export class OverlayControls {
  #act;
  #overlay = null;
  #order = { column: "number", sign: -1 };
  #showsTable = true;

  constructor(act) {
    this.#act = act;
    const onchange = () => act({ overlay: this.menu.value || null });
    this.menu = element("select", "input", [], { onchange, ariaLabel: "Overlay" });
    this.picker = labelled("Overlay", this.menu, "inline");
    this.legend = element("div", "legend");
    this.table = element("div", "table");
  }

  // `choices` are pairs of a name and a label.
  show(choices, picked, overlay) {
    this.picker.hidden = !choices.length;
    fillIfChanged(this.menu, [["", "None"], ...choices], (all) =>
      all.map(([value, label]) => new Option(label, value)),
    );
    this.menu.value = picked ?? "";
    this.#overlay = overlay;
    this.#draw();
  }

  #draw() {
    const { title, legend, remark, table } = this.#overlay ?? {};
    const shown = this.#showsTable;
    fillIfChanged(this.legend, legend && { title, legend, remark, shown }, () => this.#drawLegend(this.#overlay));
    fillIfChanged(this.table, shown && table && [table, this.#order], () => this.#drawTable(table));
  }

  #drawLegend({ title, legend, remark }) {
    const steps = legend.map(([level, label]) => {
      const swatch = element("span", "swatch");
      swatch.dataset.level = level;
      return element("span", "level", [swatch, label]);
    });
    const toggle = () => {
      this.#showsTable = !this.#showsTable;
      this.#draw();
    };
    const table = button("link", ["Table"], toggle, { ariaPressed: String(this.#showsTable) });
    return [element("b", "what", [title]), ...steps, table, element("div", "remark", [remark])];
  }

  #drawTable({ headings, rows, note }) {
    const { column, sign } = this.#order;
    const compare = (a, b) => (column === "name" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
    const sorted = rows.toSorted((a, b) => sign * compare(a[column], b[column]));
    const head = COLUMNS.map((name, index) => {
      const sort = () => {
        this.#order = { column: name, sign: name === column ? -sign : name === "name" ? 1 : -1 };
        this.#draw();
      };
      const ariaSort = name !== column ? "none" : sign > 0 ? "ascending" : "descending";
      return element("th", name, [button("sort", [headings[index]], sort)], { ariaSort });
    });
    const body = sorted.map(({ name, kind, nodes, text, share }) => {
      const open = button("crumb", [name], () => this.#act({ reveal: name, kind }), { title: name });
      const number = element("td", "number", [text, element("span", "share", [share])]);
      return element("tr", "row", [element("td", "name", [open]), element("td", "nodes", [String(nodes)]), number]);
    });
    const parts = [element("thead", "head", [element("tr", "row", head)]), element("tbody", "body", body)];
    return [element("table", "modules", parts), note && element("div", "rest", [note])];
  }
}
