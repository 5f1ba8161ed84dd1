// The tables. Each is a function of what control last said.

import { count, element, say, size, swatch, table } from "./dom.js";
import { STATE_COLOURS, colourOf } from "./picture.js";

/** @import { Finding, Manager, Operation, Plan, Ring, RingEvent, Size } from "./api.js" */

/** @type {Record<string, string[]>} */
const ORDERS = { running: ["pause", "cancel"], paused: ["resume", "cancel"], held: ["resume", "cancel"] };

/**
 * @param {Finding[]} list
 * @returns {HTMLElement[]}
 */
export function findings(list) {
  if (list.length === 0) return [say("good", "All is well.")];
  return list.flatMap(({ code, severity, ring, message, remedy, since }) => [
    say("bad", `${severity === "critical" ? "Trouble" : "Warning"}${ring ? ` in ring ${ring}` : ""}: ${message}`),
    say("quiet", `Next: ${remedy} (${code}, since ${new Date(since).toLocaleTimeString("en-GB")})`),
  ]);
}

/**
 * @param {Ring} ring
 * @returns {HTMLElement[]}
 */
export function states(ring) {
  return Object.entries(ring.states).map(([state, vnodes]) => element("li", {}, swatch(STATE_COLOURS[state], `${count(vnodes)} ${state}`)));
}

/**
 * @param {Ring} ring
 * @param {Size[]} sizes
 * @returns {HTMLElement}
 */
export function pnodes(ring, sizes) {
  const unwell = new Map(Object.entries(ring.unwell));
  const rows = ring.pnodes.toSorted((a, b) => Number(unwell.has(b.name)) - Number(unwell.has(a.name))).map((pnode) => {
    const measured = sizes.find(({ name }) => name === pnode.name);
    return [
      swatch(colourOf(ring, pnode.name), pnode.name),
      say(unwell.has(pnode.name) ? "bad" : "good", unwell.get(pnode.name) ?? "well", "span"),
      `${pnode.weight}`,
      count(pnode.vnodes),
      `${(pnode.share * 100).toFixed(1)}%`,
      ...(measured ? [count(measured.rows), size(measured.bytes), count(measured.requests_per_second)] : ["", "", ""]),
      measured?.disk_bytes === undefined ? "" : `${size(measured.disk_bytes)} (${size(measured.dead_bytes ?? 0)} dead)`,
      [pnode.url].flat().join(", "),
    ];
  });
  return table(["Name", "Health", "Weight", "Vnodes", "Share", "Rows", "Size", "Requests/s", "On disk", "URL"], rows);
}

/**
 * @param {Ring} ring
 * @returns {HTMLElement}
 */
export function proxies(ring) {
  const rows = ring.proxies.toSorted((a, b) => Number(a.live) - Number(b.live) || a.ring_version - b.ring_version).map((proxy) => {
    const behind = ring.version - proxy.ring_version;
    const state = !proxy.live ? "silent" : behind > 0 ? `${behind} behind` : "current";
    return [proxy.id, `${proxy.ring_version}`, say(state === "current" ? "good" : "bad", state, "span")];
  });
  return table(["Id", "Version", "State"], rows, 12);
}

/**
 * @param {Manager[]} live
 * @returns {HTMLElement}
 */
export function managers(live) {
  return table(["Id", "Group", "Role", "Running"], live.map((it) => [it.id, it.group, it.primary ? "primary" : "member", count(it.assigned.length)]));
}

/**
 * @param {Operation} operation
 * @returns {HTMLElement}
 */
function progressOf({ id, state, progress }) {
  const isRunning = state === "running";
  const parts = [
    progress.moves_total > 0 && `${count(progress.moves_done)} of ${count(progress.moves_total)} vnodes`,
    progress.rows_copied > 0 && `${count(progress.rows_copied)} rows`,
    isRunning && progress.rows_per_second > 0 && `${count(progress.rows_per_second)} rows/s`,
    isRunning && progress.eta_seconds !== null && `ETA ${count(progress.eta_seconds)} s`,
  ];
  const bar = state in ORDERS ? [element("progress", { value: `${progress.fraction}`, "aria-label": `operation ${id}` })] : [];
  return element("div", {}, parts.filter(Boolean).join(", "), ...bar);
}

/**
 * @param {Operation[]} list
 * @returns {HTMLElement}
 */
export function operations(list) {
  const rows = list.map((operation) => {
    const { id, held, reason } = operation;
    const notes = [reason && `Reason: ${reason}`, held && `Next: ${held.next_command}`].flatMap((note) => (note ? [say("quiet", note, "div")] : []));
    // The first button stays the same node as it turns from pause to resume, and so keeps the focus.
    const buttons = (ORDERS[operation.state] ?? []).map((order) => element("button", { "data-operation": `${id}` }, order));
    return [`${id}`, operation.kind, say(held ? "bad" : "", operation.state, "span"), progressOf(operation), element("div", {}, operation.detail, ...notes), element("div", {}, ...buttons)];
  });
  return table(["Id", "Kind", "State", "Progress", "Detail", "Orders"], rows);
}

/**
 * @param {RingEvent[]} list
 * @returns {HTMLElement}
 */
export function events(list) {
  const rows = list.toReversed().map((event) => {
    const subjects = ["ring", "operation", "pnode", "proxy", "manager"].filter((name) => event[name]).map((name) => `${name} ${event[name]}`);
    return [new Date(event.at).toLocaleTimeString("en-GB"), event.kind, subjects.join(", "), `${event.message ?? ""}`];
  });
  return table(["Time", "Kind", "About", "Message"], rows);
}

/**
 * @param {Plan} made
 * @returns {HTMLElement[]}
 */
export function plan(made) {
  if (made.unchanged) return [say("good", "The ring already matches this topology.")];
  const rows = made.pnodes.map((it) => [
    it.name,
    `${count(it.before)} → ${count(it.after)}`,
    `${count(it.rows_before)} → ${count(it.rows_after)}`,
    [it.disk_bytes_before, it.disk_bytes_peak, it.disk_bytes_after].flatMap((bytes) => (bytes === undefined ? [] : size(bytes))).join(" → "),
    it.capacity ? size(it.capacity) : "",
  ]);
  return [
    ...made.problems.map((problem) => say("bad", problem)),
    ...made.warnings.map((warning) => say("quiet", `Warning: ${warning}`)),
    say("", [...made.changes, `${count(made.moves.length)} vnodes move, with about ${count(made.rows)} rows (${size(made.bytes)})`].join("; ")),
    table(["Pnode", "Vnodes", "Rows", "On disk: before, peak, after", "Capacity"], rows),
  ];
}
