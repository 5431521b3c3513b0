// @ts-check
// Asks the process for its state once a second. Whatever it says is shown through textContent only.

import { Drawing } from "./drawing.js";
import { Viewport } from "./viewport.js";

/**
 * @typedef {{messages_in: number, messages_out: number, refusals: number,
 *   bytes_in: number, bytes_out: number, sessions: number}} Counters
 * @typedef {{port: number, listen: string, leads_to: string, failure: ?string, fault: ?string,
 *   counters: ?Counters}} Port
 * @typedef {{waiting: number, undeliverable: number, reports: number, bytes: number, age_seconds: number,
 *   carried?: number, confirmed?: number, answers?: number}} Queue
 * @typedef {{name: string, here: boolean, down?: boolean, queue: ?Queue, ports: Port[], apps: {name: string, does: string}[]}} NetworkNode
 * @typedef {{node: string, in: number, out: number, destination: string, since: string,
 *   mode: string, sealed: boolean, origin: ?string}} Session
 * @typedef {{time: string, node: string, port: number, warning: boolean, text: string}} Happening
 * @typedef {{version: string, nodes: NetworkNode[], open_sessions: number,
 *   sessions: Session[], events: Happening[]}} State
 * @typedef {{to: string, port: number, leads_to: string, origin: string,
 *   ports?: {port: number, label: string}[], detour?: boolean}} Route
 * @typedef {{hops: {node: string, route: ?Route}[], arrives: boolean, verdict: string,
 *   unseen?: string[]}} Path
 * @typedef {{name: string, up: ?boolean, reason: ?string, seconds: ?number, version: ?string, same_file: ?boolean,
 *   certificate_expires: ?string, queue: ?Queue, links: {port: number, up: ?boolean, reason: ?string}[]}} Status
 * @typedef {{cells: (string | number)[], bad?: boolean}} Row
 */

const POLL_MS = 1000;
const TIMEOUT_MS = 10000;

/** @type {(id: string) => HTMLElement} */
const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @type {(id: string) => HTMLInputElement} */
const input = (id) => /** @type {HTMLInputElement} */ (element(id));
/** @type {(time: string) => string} */
const clock = (time) => new Date(time).toLocaleTimeString("en-GB");

/** @param {number} seconds */
function duration(seconds) {
  /** @type {[number, string][]} */
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [length, unit] = units.find(([length]) => seconds >= 2 * length) ?? [1, "s"];
  return `${Math.floor(seconds / length)}\u00a0${unit}`;
}

/** @type {State | undefined} */
let state;
/** @type {Drawing | undefined} */
let drawing;

/**
 * @param {string} path
 * @param {Record<string, string>} [parameters]
 */
async function get(path, parameters = {}) {
  const response = await fetch(`${path}?${new URLSearchParams(parameters)}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

/**
 * Changes only the cells that differ, so that selected text stays selected.
 * @param {string} id
 * @param {Row[]} rows
 */
function fill(id, rows) {
  const table = /** @type {HTMLTableElement} */ (element(id));
  const [body, headings] = [table.tBodies[0], table.rows[0].cells];
  while (body.rows.length > rows.length) body.deleteRow(-1);
  rows.forEach(({ cells, bad }, index) => {
    const row = body.rows[index] ?? body.insertRow();
    row.classList.toggle("bad", Boolean(bad));
    cells.forEach((value, column) => {
      const cell = row.cells[column] ?? row.insertCell();
      cell.className = headings[column].className;
      write(cell, typeof value === "number" ? value.toLocaleString("en") : value);
    });
  });
}

/**
 * @param {HTMLElement} target
 * @param {string} text
 * @param {boolean} [bad]
 */
function write(target, text, bad = false) {
  if (target.textContent !== text) target.textContent = text;
  target.classList.toggle("bad", bad);
}

/**
 * @param {State} state
 * @returns {Map<string, Port>}
 */
function portsOf(state) {
  return new Map(state.nodes.flatMap((node) => node.ports.map((port) => [`${node.name}:${port.port}`, port])));
}

/** @param {State} next */
async function showNetwork(next) {
  drawing = new Drawing(await (await get("map.svg")).text(), (name) => {
    input("node").value = name;
    showPicked().catch(showTrouble);
  });
  element("map").replaceChildren(drawing.svg);
  new Viewport(/** @type {SVGSVGElement} */ (element("map").querySelector("svg")), input("zoom"));
  const picked = next.nodes.find((node) => node.name === input("node").value) ?? next.nodes.find((node) => node.here);
  element("node").replaceChildren(...next.nodes.map((node) => new Option(node.name, node.name, false, node === picked)));
}

function showPorts() {
  const node = state?.nodes.find(({ name }) => name === input("node").value);
  if (!state || !node) return;
  drawing?.showNodes(node.name, state.nodes);
  write(element("ports-title"), `Ports of ${node.name}${node.here ? "" : ", which runs in another process"}`);
  fill("ports", node.ports.map(({ port, leads_to, listen, failure, counters: c }) => {
    const counts = c ? [c.messages_in, c.messages_out, c.refusals, c.bytes_in, c.bytes_out, c.sessions] : Array(6).fill("");
    return { cells: [String(port), leads_to, listen, ...counts], bad: failure !== null };
  }));
}

async function showPicked() {
  showPorts();
  const node = input("node").value;
  /** @type {{total: number, routes: Route[]}} */
  const { total, routes } = await (await get("api/routes", { node })).json();
  if (node !== input("node").value) return;
  write(element("routes-title"), `Routes of ${node}${total > routes.length ? ` (${routes.length} of ${total})` : ""}`);
  const apps = state?.nodes.find(({ name }) => name === node)?.apps ?? [];
  const ofApps = apps.map(({ name, does }) => ({ to: `${node}/${name}`, port: 0, leads_to: does, origin: "apps" }));
  fill("routes", [...ofApps, ...routes].map((/** @type {Route} */ { to, port, leads_to, origin, ports = [{ port, label: leads_to }] }) => ({
    cells: [to, ports.map(({ port }) => port).join(",\u00a0"), ports.map(({ label }) => label).join(", "), origin],
  })));
  await showPath();
}

async function showPath() {
  const asked = () => ({ node: input("node").value, to: input("destination").value.trim() });
  const { node, to } = asked();
  /** @type {Path} */
  const path = node && to ? await (await get("api/path", { node, to })).json() : { hops: [], arrives: true, verdict: "" };
  if (node !== asked().node || to !== asked().to) return;
  element("path").hidden = !to;
  fill("path", path.hops.map(({ node, route }) => ({
    cells: route ? [node, route.to, String(route.port), route.origin + (route.detour ? ", detour" : "")] : [node, "stops here", "", ""],
  })));
  const unseen = path.unseen ? `, as far as this process can see: it has no report from ${path.unseen.join(", ")}` : "";
  write(element("verdict"), path.verdict + unseen, !path.arrives);
  element("verdict").classList.toggle("unsure", Boolean(unseen));
  drawing?.showPath(path.hops.map(({ node, route }) => ({ node, port: route?.port })), path.arrives);
}

/**
 * @param {State} now
 * @param {State} before
 */
function showActivity(now, before) {
  const [ports, earlier] = [portsOf(now), portsOf(before)];
  const failing = [...ports].filter(([, port]) => port.failure !== null);
  drawing?.showFailures(new Map(failing.map(([name, port]) => [name, port.failure ?? ""])));
  drawing?.showTraffic(new Map([...ports].flatMap(([name, { counters }]) => {
    const old = earlier.get(name)?.counters;
    if (!counters || !old) return [];
    return [[name, { arrived: counters.messages_in - old.messages_in, left: counters.messages_out - old.messages_out }]];
  })));
  const faulty = [...ports].filter(([, port]) => port.fault !== null);
  drawing?.showFaults(new Set(faulty.map(([name]) => name)));
  fill("failures", failing.map(([name, port]) => ({ cells: [name, port.leads_to, port.failure ?? ""], bad: true })));
  element("on-purpose").hidden = faulty.length === 0;
  fill("faults", faulty.map(([name, port]) => ({ cells: [name, port.leads_to, port.fault ?? ""] })));
  fill("sessions", now.sessions.map((s) => ({
    cells: [clock(s.since), s.node, `${s.in}\u00a0→\u00a0${s.out}`, s.origin ?? "unknown", s.destination + (s.mode && ` (${s.mode})`) + (s.sealed ? ", sealed" : "")],
  })));
  fill("events", now.events.map((e) => ({ cells: [clock(e.time), `${e.node}:${e.port}`, e.text], bad: e.warning })));
  const listed = now.sessions.length < now.open_sessions ? `${now.sessions.length} of ` : "";
  write(element("sessions-title"), `Open sessions (${listed}${now.open_sessions})`);
  const here = now.nodes.filter((node) => node.here).length;
  write(element("status"), `Nodes in this process: ${here} of ${now.nodes.length}. Failing ports: ${failing.length}.`, failing.length > 0);
}

/** @param {State} now */
function showQueues(now) {
  const hasFar = now.nodes.some(({ queue }) => queue?.carried !== undefined);
  for (const heading of element("queues").querySelectorAll(".far")) heading.toggleAttribute("hidden", !hasFar);
  const rows = now.nodes.flatMap(({ name, queue: q }) => q ? [{
    cells: [name, q.waiting, q.waiting ? duration(q.age_seconds) : "", q.undeliverable, q.reports, q.bytes,
      q.carried ?? "", q.confirmed ?? "", q.answers ?? ""].slice(0, hasFar ? undefined : -3),
    bad: q.undeliverable + q.reports > 0,
  }] : []);
  element("stores").hidden = rows.length === 0;
  fill("queues", rows);
}

/**
 * Fills the table of the other processes' nodes, and puts what they report into `now`.
 * @param {State} now
 */
async function showOthers(now) {
  element("elsewhere").hidden = now.nodes.every(({ here }) => here);
  if (element("elsewhere").hidden) return;
  /** @type {{nodes: Status[]}} */
  const { nodes } = await (await get("api/status")).json();
  const ports = portsOf(now);
  const byName = new Map(now.nodes.map((node) => [node.name, node]));
  for (const { name, up, links, queue } of nodes) {
    Object.assign(byName.get(name) ?? {}, { queue, down: up === false });
    for (const { port, reason } of links) Object.assign(ports.get(`${name}:${port}`) ?? {}, { failure: reason });
  }
  fill("others", nodes.map(({ name, up, reason, seconds, version, same_file, certificate_expires, links }) => ({
    cells: [
      name,
      up ? "up" : `${up === null ? "unknown" : "down"}: ${reason}`,
      seconds === null ? "" : `${(seconds * 1000).toFixed(1)}\u00a0ms`,
      version ?? (up ? "no report" : ""),
      same_file === null ? "" : same_file ? "same" : "differs",
      version ? `${links.filter((link) => link.up).length} of ${links.length}` : "",
      certificate_expires?.slice(0, 10) ?? "",
    ],
    bad: up === false,
  })));
}

/** @param {Error} error */
function showTrouble(error) {
  write(element("status"), `No answer from the process, so this page is out of date (${error.message}).`, true);
  element("verdict").classList.add("unsure");
}

async function refresh() {
  /** @type {State} */
  const now = await (await get("api/state")).json();
  const isNew = now.version !== state?.version;
  if (isNew) await showNetwork(now);
  await showOthers(now);
  showQueues(now);
  showActivity(now, state ?? now);
  state = now;
  if (isNew) return showPicked();
  showPorts();
  // The path follows the state of the links.
  await showPath();
}

element("node").addEventListener("change", () => showPicked().catch(showTrouble));
element("destination").addEventListener("input", () => showPath().catch(showTrouble));
element("question").addEventListener("submit", (event) => event.preventDefault());

for (;;) {
  if (!input("pause").checked && !document.hidden) await refresh().catch(showTrouble);
  await new Promise((resume) => setTimeout(resume, POLL_MS));
}
