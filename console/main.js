// Keeps the page current. Each kind of figure is fetched at a pace that suits its cost.

import { call, ringPath } from "./api.js";
import { byId, element, failure, say, show } from "./dom.js";
import { loadTopology, wireForms } from "./forms.js";
import { picture } from "./picture.js";
import * as views from "./views.js";

/** @import { Health, Operation, RingEvent, Size, Slice } from "./api.js" */

const SIZES_EVERY_MS = 10_000;
const chooser = byId("ring", HTMLSelectElement);

let chosen = "";
let drawnVersion = 0;
/** @type {{at: number, pnodes: Size[]}} */
let sizes = { at: 0, pnodes: [] };
/** @type {Operation[]} */
let unfinished = [];

/**
 * @param {string} ring
 * @returns {Promise<void>}
 */
async function choose(ring) {
  [chosen, drawnVersion, sizes] = [ring, 0, { at: 0, pnodes: [] }];
  await loadTopology(ring);
}

/** @returns {Promise<void>} */
async function refreshRing() {
  /** @type {Health} */
  const health = await call("v1/health");
  show("trouble", ...views.findings(health.findings));
  // Control cannot read its database, so the last tables say more than empty ones would.
  if (health.rings.length === 0 && health.findings.some(({ code }) => code === "database_unreachable")) return;
  show("managers", views.managers(health.managers));
  show("ring", ...health.rings.map(({ name }) => element("option", {}, name)));
  unfinished = health.operations;

  const named = (/** @type {string} */ wanted) => health.rings.find(({ name }) => name === wanted);
  const ring = named(chosen) ?? named("default") ?? health.rings.at(0);
  if ((ring?.name ?? "default") !== chosen) await choose(ring?.name ?? "default");
  chooser.value = chosen;
  show("summary", say("", ring ? `${ring.backend} ring, version ${ring.version}` : "There is no ring yet. Apply a topology below.", "span"));
  if (!ring) return;

  show("states", ...views.states(ring));
  show("proxies", views.proxies(ring));
  if (ring.version !== drawnVersion) {
    /** @type {Slice[]} */
    const slices = await call(`console/picture/${encodeURIComponent(ring.name)}`);
    show("picture", picture(ring, slices));
    drawnVersion = ring.version;
  }
  if (Date.now() - sizes.at > SIZES_EVERY_MS) {
    /** @type {{pnodes: Size[], unmeasured: string[]}} */
    const { pnodes, unmeasured } = await call(ringPath(ring.name, "/sizes?limit=0"));
    sizes = { at: Date.now(), pnodes: pnodes.filter(({ name }) => !unmeasured.includes(name)) };
  }
  show("pnodes", views.pnodes(ring, sizes.pnodes));
}

/** @returns {Promise<void>} */
async function refreshActivity() {
  /** @type {[{operations: Operation[]}, {events: RingEvent[]}]} */
  const [{ operations }, { events }] = await Promise.all([call(`v1/operations?limit=5&ring=${encodeURIComponent(chosen)}`), call("v1/events?tail=8")]);
  const older = unfinished.filter(({ id, ring }) => ring === chosen && id < operations[0]?.id);
  show("operations", views.operations([...older, ...operations].toReversed()));
  show("events", views.events(events));
}

/**
 * @param {() => Promise<void>} refresh
 * @param {number} pauseMs
 * @returns {Promise<never>}
 */
async function keep(refresh, pauseMs) {
  for (;;) {
    if (!document.hidden) await refresh().catch((error) => show("trouble", say("bad", "This page is out of date."), failure(error)));
    await new Promise((resolve) => setTimeout(resolve, pauseMs));
  }
}

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";
byId("theme", Element).addEventListener("click", () => {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (root.dataset.theme = isDark ? "light" : "dark"));
});
chooser.addEventListener("change", () => choose(chooser.value).then(refreshRing));
wireForms(() => chosen);
keep(refreshRing, 1500);
keep(refreshActivity, 700);
