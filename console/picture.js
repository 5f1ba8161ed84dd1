// Draws the ring from a fixed number of slices, so that its size makes no difference.

import { count } from "./dom.js";

/** @import { Ring, Slice } from "./api.js" */

/** @type {Record<string, string>} */
export const STATE_COLOURS = {
  writable: "var(--line)",
  read_only: "#e5a000",
  moving: "#e5484d",
  disabled: "var(--ink)",
  snapshot: "#8e6fd8",
};

/**
 * @param {Ring} ring
 * @param {string} pnode
 * @returns {string}
 */
export function colourOf(ring, pnode) {
  return `oklch(0.66 0.12 ${(250 + 137.5 * ring.pnodes.findIndex(({ name }) => name === pnode)) % 360})`;
}

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 * @param {(Node | string)[]} children
 * @returns {SVGElement}
 */
function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/**
 * One arc for each run of slices with the same label, clockwise from the top.
 * @param {string[]} labels
 * @param {(label: string) => string} colour
 * @param {number} radius
 * @param {number} width
 * @returns {SVGElement[]}
 */
function band(labels, colour, radius, width) {
  const starts = labels.flatMap((label, at) => (label === labels[at - 1] ? [] : [at]));
  const circle = { r: `${radius}`, fill: "none", "stroke-width": `${width}`, pathLength: `${labels.length}`, transform: "rotate(-90)" };
  return starts.map((start, run) => {
    const dashes = `0 ${start} ${(starts[run + 1] ?? labels.length) - start} ${labels.length}`;
    return shape("circle", { ...circle, stroke: colour(labels[start]), "stroke-dasharray": dashes }, shape("title", {}, labels[start]));
  });
}

/**
 * @param {Ring} ring
 * @param {Slice[]} slices
 * @returns {SVGElement}
 */
export function picture(ring, slices) {
  return shape(
    "svg",
    { viewBox: "-100 -100 200 200", role: "img", "aria-label": `${ring.vnode_count} vnodes on ${ring.pnodes.length} pnodes` },
    ...band(slices.map(({ pnode }) => pnode), (pnode) => colourOf(ring, pnode), 72, 28),
    ...band(slices.map(({ state }) => state), (state) => STATE_COLOURS[state], 93, 8),
    shape("text", { y: "2" }, count(ring.vnode_count)),
    shape("text", { y: "15", class: "quiet" }, "vnodes"),
  );
}
