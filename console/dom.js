// Builds the page. Strings only ever become text nodes, so nothing that a user wrote is markup.

/** @typedef {Node | string} Child */

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} kind
 * @returns {T}
 */
export function byId(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page has no #${id}`);
  return found;
}

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 * @param {Child[]} children
 * @returns {HTMLElement}
 */
export function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/**
 * @param {"good" | "bad" | "quiet" | ""} tone
 * @param {string} text
 * @param {string} [tag]
 * @returns {HTMLElement}
 */
export function say(tone, text, tag = "p") {
  return element(tag, { class: tone }, text);
}

/**
 * @param {string} colour
 * @param {string} text
 * @returns {HTMLElement}
 */
export function swatch(colour, text) {
  const mark = element("span", { class: "swatch" });
  mark.style.background = colour;
  return element("span", {}, mark, text);
}

/**
 * Long tables are cut, so callers put what matters first.
 * @param {string[]} headings
 * @param {Child[][]} rows
 * @param {number} [most]
 * @returns {HTMLElement}
 */
export function table(headings, rows, most = 50) {
  if (rows.length === 0) return say("quiet", "None.");
  const head = element("tr", {}, ...headings.map((heading) => element("th", { scope: "col" }, heading)));
  const body = rows.slice(0, most).map((cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell))));
  const more = rows.length > most ? [say("quiet", `And ${count(rows.length - most)} more.`)] : [];
  return element("div", {}, element("table", {}, element("thead", {}, head), element("tbody", {}, ...body)), ...more);
}

/**
 * Changes only the nodes that differ, so that focus, a selection and a click in progress survive.
 * @param {Node} parent
 * @param {Node[]} wanted
 * @returns {void}
 */
function reconcile(parent, wanted) {
  wanted.forEach((node, at) => {
    const present = parent.childNodes[at];
    if (!present) parent.appendChild(node);
    else if (present.cloneNode().isEqualNode(node.cloneNode())) reconcile(present, [...node.childNodes]);
    else present.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}

/**
 * @param {string} id
 * @param {Node[]} children
 * @returns {void}
 */
export function show(id, ...children) {
  reconcile(byId(id, Element), children);
}

/**
 * @param {number} number
 * @returns {string}
 */
export function count(number) {
  return Math.round(number).toLocaleString("en");
}

/**
 * @param {number} bytes
 * @returns {string}
 */
export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/**
 * @param {unknown} error
 * @param {string} [tag]
 * @returns {HTMLElement}
 */
export function failure(error, tag) {
  return say("bad", error instanceof Error ? error.message : String(error), tag);
}
