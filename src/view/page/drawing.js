// @ts-check
// The map: the server's drawing, brought to life. A port is named as on the wire, "RED:2".

const MOST_DOTS_ON_A_LINK = 3;
const MOST_DOTS = 200;
/** How far a hop's arrow bends from its link, and how much room it leaves round a node. */
const [BEND, GAP] = [46, 6];
/** A tick, a cross and a ring with an arrowhead, as in the page's legend. */
const MARKS = { arrives: "M-5 0l4 4l6 -8", stops: "M-4 -4l8 8m0 -8l-8 8", loop: "M4 -3a5 5 0 1 0 1 4M5 -7v4h-4" };
const calm = matchMedia("(prefers-reduced-motion: reduce)");

export class Drawing {
  /**
   * @param {string} source
   * @param {(node: string) => void} onPick
   */
  constructor(source, onPick) {
    this.svg = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
    this.links = [...this.svg.querySelectorAll("line")];
    const nodes = [.../** @type {NodeListOf<SVGGElement>} */ (this.svg.querySelectorAll(".node"))];
    this.nodes = new Map(nodes.map((node) => [node.dataset.name ?? "", node]));
    this.way = this.svg.appendChild(this.#create("g", { class: "way" }));
    for (const link of this.links) link.append(this.#create("title"));
    for (const node of nodes) {
      const pick = () => onPick(node.dataset.name ?? "");
      node.setAttribute("role", "button");
      node.setAttribute("tabindex", "0");
      node.addEventListener("click", pick);
      node.addEventListener("keydown", (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        pick();
      });
    }
  }

  /**
   * @param {string} picked
   * @param {{name: string, here: boolean, down?: boolean}[]} nodes
   */
  showNodes(picked, nodes) {
    for (const { name, here, down } of nodes) {
      const node = this.nodes.get(name);
      node?.setAttribute("aria-pressed", String(name === picked));
      node?.classList.toggle("elsewhere", !here);
      node?.classList.toggle("dead", Boolean(down));
    }
  }

  /**
   * An arrow for each hop, and a mark where the path ends. The hops of a loop are drawn as one.
   * @param {{node: string, port?: number}[]} hops
   * @param {boolean} arrives
   */
  showPath(hops, arrives) {
    const ports = new Set(hops.map(({ node, port }) => `${node}:${port}`));
    for (const link of this.links) link.classList.toggle("chosen", ends(link).some((end) => ports.has(end)));
    const last = hops.at(-1);
    const loopStart = hops.findIndex(({ node }) => node === last?.node);
    const isLoop = loopStart < hops.length - 1;
    const arrows = hops.slice(1).map(({ node }, n) => this.#arrow(hops[n].node, node, isLoop && n >= loopStart));
    const kind = isLoop ? "loop" : arrives ? "arrives" : "stops";
    this.way.replaceChildren(...arrows, ...(last ? [this.#mark(last.node, kind)] : []));
  }

  /** @param {string} name */
  #box(name) {
    const frame = this.nodes.get(name)?.querySelector("rect");
    const [x, y, width, height] = ["x", "y", "width", "height"].map((key) => Number(frame?.getAttribute(key)));
    return { x: x + width / 2, y: y + height / 2, width, height };
  }

  /**
   * It bends to its right, so a hop and the one straight back form a ring.
   * @param {string} from
   * @param {string} to
   * @param {boolean} isInLoop
   */
  #arrow(from, to, isInLoop) {
    const [a, b] = [this.#box(from), this.#box(to)];
    const bend = BEND / Math.hypot(b.x - a.x, b.y - a.y);
    const via = { x: (a.x + b.x) / 2 - (b.y - a.y) * bend, y: (a.y + b.y) / 2 + (b.x - a.x) * bend };
    const [start, end] = [a, b].map(({ x, y, width, height }) => {
      const share = Math.min((width / 2 + GAP) / Math.abs(via.x - x), (height / 2 + GAP) / Math.abs(via.y - y));
      return { x: x + (via.x - x) * share, y: y + (via.y - y) * share };
    });
    const angle = (Math.atan2(end.y - via.y, end.x - via.x) * 180) / Math.PI;
    const arrow = this.#create("g", { class: isInLoop ? "hop loop" : "hop" });
    arrow.append(
      this.#create("path", { d: `M${start.x} ${start.y}Q${via.x} ${via.y} ${end.x} ${end.y}` }),
      this.#create("polygon", { points: "3,0 -11,-6 -11,6", transform: `translate(${end.x} ${end.y}) rotate(${angle})` }),
    );
    return arrow;
  }

  /**
   * @param {string} name
   * @param {keyof typeof MARKS} kind
   */
  #mark(name, kind) {
    const { x, y, width, height } = this.#box(name);
    const mark = this.#create("g", { class: `end ${kind}`, transform: `translate(${x + width / 2} ${y - height / 2})` });
    mark.append(this.#create("circle", { r: "11" }), this.#create("path", { d: MARKS[kind] }));
    return mark;
  }

  /** @param {Set<string>} ports */
  showFaults(ports) {
    for (const link of this.links) link.classList.toggle("faulty", ends(link).some((end) => ports.has(end)));
  }

  /** @param {Map<string, string>} reasons by port */
  showFailures(reasons) {
    for (const link of this.links) {
      const reason = ends(link).map((end) => reasons.get(end)).find(Boolean);
      link.classList.toggle("failing", reason !== undefined);
      if (link.firstChild) link.firstChild.textContent = reason ?? ends(link).join(" - ");
    }
  }

  /**
   * One end of a link may run in another process, so either end's count will do.
   * @param {Map<string, {arrived: number, left: number}>} traffic by port, since the last call
   */
  showTraffic(traffic) {
    for (const link of this.links) {
      const [a, b] = ends(link).map((end) => traffic.get(end));
      const [forth, back] = [a ? a.left : (b?.arrived ?? 0), b ? b.left : (a?.arrived ?? 0)];
      link.classList.toggle("busy", forth + back > 0);
      if (calm.matches) continue;
      const [start, end] = [1, 2].map((n) => `translate(${link.getAttribute(`x${n}`)}px, ${link.getAttribute(`y${n}`)}px)`);
      this.#sendDots(forth, [start, end]);
      this.#sendDots(back, [end, start]);
    }
  }

  /**
   * @param {number} messages
   * @param {string[]} transform
   */
  #sendDots(messages, transform) {
    const layer = this.svg.querySelector(".traffic");
    for (let n = 0; layer && n < Math.min(messages, MOST_DOTS_ON_A_LINK) && layer.childElementCount < MOST_DOTS; n++) {
      const dot = layer.appendChild(this.#create("circle", { r: "6" }));
      dot.animate({ transform }, { duration: 900, delay: 300 * n, fill: "both" }).onfinish = () => dot.remove();
    }
  }

  /**
   * @param {string} name
   * @param {Record<string, string>} [attributes]
   */
  #create(name, attributes = {}) {
    const element = document.createElementNS(this.svg.namespaceURI, name);
    for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
    return element;
  }
}

/**
 * @param {SVGLineElement} link
 * @returns {string[]}
 */
function ends(link) {
  return [link.dataset.a ?? "", link.dataset.b ?? ""];
}
