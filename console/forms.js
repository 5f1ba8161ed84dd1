// What a person can do. Only a topology that has just been planned can be applied, and only while
// that plan still holds.

import { call, ringPath } from "./api.js";
import { byId, failure, say, show } from "./dom.js";
import * as views from "./views.js";

/** @import { Plan } from "./api.js" */

const text = byId("topology-text", HTMLTextAreaElement);
const apply = byId("apply", HTMLButtonElement);

/** @type {{ring: string, topology: string, plan: Plan} | null} */
let planned = null;

/** @returns {void} */
function forgetPlan() {
  planned = null;
  apply.disabled = true;
  show("plan-result");
}

/**
 * @param {string} ring
 * @returns {Promise<void>}
 */
export async function loadTopology(ring) {
  forgetPlan();
  const blank = { pnodes: [{ name: "a", url: "http://127.0.0.1:7101", weight: 1 }] };
  text.value = JSON.stringify(await call(ringPath(ring, "/topology")).catch(() => blank), null, 2);
}

/**
 * Shows what an action gives, or why it failed.
 * @param {string} id
 * @param {string} event
 * @param {string} resultId
 * @param {(event: Event) => Promise<Node[]>} action
 * @returns {void}
 */
function on(id, event, resultId, action) {
  byId(id, Element).addEventListener(event, async (happened) => {
    happened.preventDefault();
    show(resultId, ...(await action(happened).catch((error) => [failure(error, "span")])));
  });
}

/**
 * @param {() => string} chosenRing
 * @returns {Promise<Node[]>}
 */
async function makePlan(chosenRing) {
  const [ring, topology] = [chosenRing(), text.value];
  /** @type {Plan} */
  const plan = await call(ringPath(ring, "/plan"), { method: "POST", body: topology });
  if (text.value !== topology || chosenRing() !== ring) return [];
  planned = { ring, topology, plan };
  apply.disabled = plan.unchanged || plan.problems.length > 0;
  return views.plan(plan);
}

/**
 * @param {() => string} chosenRing
 * @returns {void}
 */
export function wireForms(chosenRing) {
  text.addEventListener("input", forgetPlan);
  byId("reload", Element).addEventListener("click", () => loadTopology(chosenRing()));

  on("topology", "submit", "plan-result", () => makePlan(chosenRing));

  on("apply", "click", "plan-result", async () => {
    if (!planned) return [];
    const { ring, topology, plan } = planned;
    forgetPlan();
    const query = new URLSearchParams({ requested_by: "console", reason: byId("reason", HTMLInputElement).value });
    // A control of protocol 1 gives no tag.
    const headers = { "If-Match": `"${plan.tag ?? plan.ring_version}"` };
    try {
      /** @type {{id?: number}} */
      const { id } = await call(ringPath(ring, `/topology?${query}`), { method: "PUT", body: topology, headers });
      return [say("good", id ? `Operation ${id} has started.` : "There was nothing to do.")];
    } catch (error) {
      if (!(error instanceof Error) || error.cause !== "precondition_failed") throw error;
      const refusal = "The ring has changed since that plan was made, so nothing was applied. This is the plan now.";
      return [say("bad", refusal), ...(await makePlan(chosenRing))];
    }
  });

  on("operations", "click", "order-result", async ({ target }) => {
    if (target instanceof HTMLButtonElement) await call(`v1/operations/${target.dataset.operation}/${target.textContent}`, { method: "POST" });
    return [];
  });

  on("lookup", "submit", "lookup-result", async () => {
    const fields = [...new FormData(byId("lookup", HTMLFormElement))].map(([name, value]) => [name, String(value)]);
    /** @type {{point: string, vnode: number, pnode: string, state: string}} */
    const found = await call(ringPath(chosenRing(), `/lookup?${new URLSearchParams(fields)}`));
    return [say("", `Point ${found.point} is in vnode ${found.vnode}, ${found.state} on pnode ${found.pnode}.`, "span")];
  });
}
