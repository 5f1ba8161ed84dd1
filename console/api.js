// Calls control, and describes the parts of its answers that the console reads.

/**
 * @typedef {{name: string, url: string | string[], weight: number, vnodes: number, share: number}} Pnode
 * @typedef {{id: string, ring_version: number, live: boolean}} ProxySession
 * @typedef {{id: string, group: string, primary: boolean, assigned: number[]}} Manager
 * @typedef {{name: string, backend: string, version: number, vnode_count: number, pnodes: Pnode[],
 *   states: Record<string, number>, unwell: Record<string, string>, proxies: ProxySession[]}} Ring
 * @typedef {{code: string, severity: string, ring: string | null, subject: string, message: string, remedy: string, since: string}} Finding
 * @typedef {{findings: Finding[], rings: Ring[], managers: Manager[], operations: Operation[]}} Health
 * @typedef {{moves_total: number, moves_done: number, rows_copied: number, rows_per_second: number,
 *   fraction: number, eta_seconds: number | null}} Progress
 * @typedef {{id: number, ring: string, kind: string, state: string, detail: string, reason: string,
 *   progress: Progress, held: {next_command: string} | null}} Operation
 * @typedef {{seq: number, at: string, kind: string} & Record<string, unknown>} RingEvent
 * @typedef {{name: string, rows: number, bytes: number, requests_per_second: number, disk_bytes?: number, dead_bytes?: number}} Size
 * @typedef {{vnode: number, pnode: string, state: string}} Slice
 * @typedef {{name: string, before: number, after: number, rows_before: number, rows_after: number,
 *   disk_bytes_before?: number, disk_bytes_peak?: number, disk_bytes_after?: number, capacity?: number | null}} PlannedPnode
 * @typedef {{ring_version: number, tag?: string, unchanged: boolean, running: number | null, moves: unknown[], rows: number,
 *   bytes: number, pnodes: PlannedPnode[], changes: string[], problems: string[], warnings: string[]}} Plan
 */

/**
 * @template T
 * @param {string} path
 * @param {RequestInit} [options]
 * @returns {Promise<T>}
 */
export async function call(path, options) {
  // A page opened with the token in its address may not pass that address to fetch.
  const response = await fetch(new URL(path, location.origin + location.pathname), options);
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.message, { cause: answer.code });
  return answer;
}

/**
 * @param {string} ring
 * @param {string} rest
 * @returns {string}
 */
export function ringPath(ring, rest) {
  return `v1/rings/${encodeURIComponent(ring)}${rest}`;
}
