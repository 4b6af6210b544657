// Functions by their ids, and links that choose them.
import { element } from "./elements.js";
import { chosen, fragment } from "./state.js";

export class Names {
  /** @param {import("./data.js").Data["functions"]} all */
  constructor(all) {
    this.all = all;
    this.ids = Object.keys(all).map(Number);
    /** Every id is below this. */
    this.count = (this.ids.at(-1) ?? 0) + 1;
  }

  /** @param {number} id */
  name(id) {
    return this.all[id][0];
  }

  /** @param {number} id */
  module(id) {
    return this.all[id][1] ?? "";
  }

  /** The function that the fragment names. */
  chosen() {
    const [name, module] = [chosen("function"), chosen("module")];
    return name ? this.ids.find((id) => this.name(id) === name && (!module || this.module(id) === module)) : undefined;
  }

  /** What chooses a function. @param {number} id */
  choice(id) {
    return { function: this.name(id), module: this.module(id) };
  }

  /** The functions whose name or module has the text that is searched for. */
  matches() {
    const wanted = chosen("search").trim().toLowerCase();
    return new Set(wanted ? this.ids.filter((id) => this.all[id].some((text) => text?.toLowerCase().includes(wanted))) : []);
  }

  /** main.js follows it. @param {number} id */
  link(id, text = this.name(id)) {
    return element("a", { href: fragment(this.choice(id)), "data-function": id }, text);
  }
}
