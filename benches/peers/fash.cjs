// fash's side of the benchmarks: `node fash.cjs create VNODES` prints a ring, and
// `node fash.cjs lookup RING KEYS` prints each key's place, and then its own memory in KiB.

const fs = require("node:fs");
const fash = require("fash");

const [command, first, second] = process.argv.slice(2);
const backend = fash.BACKEND.IN_MEMORY;
/** @type {(error: Error | null, value: string) => void} */
const print = (error, value) => {
  if (error) throw error;
  process.stdout.write(value);
};

if (command === "create") {
  const pnodes = ["tcp://a:1", "tcp://b:1", "tcp://c:1", "tcp://d:1"];
  fash.create({ algorithm: "sha256", vnodes: Number(first), pnodes, backend }).serialize(print);
} else {
  const ring = fash.deserialize({ topology: fs.readFileSync(first, "utf8"), backend });
  const keys = fs.readFileSync(second, "utf8").split("\n").filter(Boolean);
  const lines = keys.map((key) => {
    const { vnode, pnode } = ring.getNode(key);
    return `${JSON.stringify({ key, vnode: Number(vnode), pnode })}\n`;
  });
  print(null, lines.join(""));
  globalThis.gc?.();
  console.error(Math.round(process.memoryUsage().rss / 1024));
}
