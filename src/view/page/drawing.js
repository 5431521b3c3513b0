// @ts-check
// The map: the server's drawing, brought to life. A port is named as on the wire, "RED:2".

const MOST_DOTS_ON_A_LINK = 3;
const MOST_DOTS = 200;
const calm = matchMedia("(prefers-reduced-motion: reduce)");

export class Drawing {
  /**
   * @param {string} source
   * @param {(node: string) => void} onPick
   */
  constructor(source, onPick) {
    this.svg = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
    this.links = [...this.svg.querySelectorAll("line")];
    this.nodes = [.../** @type {NodeListOf<SVGGElement>} */ (this.svg.querySelectorAll(".node"))];
    for (const link of this.links) link.append(this.#create("title"));
    for (const node of this.nodes) {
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
   * @param {Set<string>} here the nodes that this process runs
   */
  showNodes(picked, here) {
    for (const node of this.nodes) {
      node.setAttribute("aria-pressed", String(node.dataset.name === picked));
      node.classList.toggle("elsewhere", !here.has(node.dataset.name ?? ""));
    }
  }

  /** @param {Set<string>} ports */
  showPath(ports) {
    for (const link of this.links) link.classList.toggle("chosen", ends(link).some((end) => ports.has(end)));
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
      const dot = layer.appendChild(this.#create("circle"));
      dot.setAttribute("r", "6");
      dot.animate({ transform }, { duration: 900, delay: 300 * n, fill: "both" }).onfinish = () => dot.remove();
    }
  }

  /** @param {string} name */
  #create(name) {
    return document.createElementNS(this.svg.namespaceURI, name);
  }
}

/**
 * @param {SVGLineElement} link
 * @returns {string[]}
 */
function ends(link) {
  return [link.dataset.a ?? "", link.dataset.b ?? ""];
}
