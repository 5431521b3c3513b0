// @ts-check
// Pan and zoom, by moving the drawing's viewBox. At first all of it is in view.

const MOST_ZOOM = 16;
/** A press that moves fewer pixels than this is a click. */
const LEAST_DRAG = 4;

export class Viewport {
  #svg;
  #whole;
  #slider;

  /**
   * @param {SVGSVGElement} svg
   * @param {HTMLInputElement} slider its value is the number of times that the scale is doubled
   */
  constructor(svg, slider) {
    const { x, y, width, height } = svg.viewBox.baseVal;
    [this.#svg, this.#whole, this.#slider] = [svg, { x, y, width, height }, slider];
    slider.value = "0";
    slider.oninput = () => this.#zoom(2 ** slider.valueAsNumber / this.#scale());
    svg.addEventListener("wheel", (event) => this.#onWheel(event), { passive: false });
    svg.addEventListener("pointerdown", (event) => this.#drag(event));
  }

  /**
   * @param {number} factor
   * @param {{x: number, y: number}} [fixed] the point that stays in its place; by default the middle
   */
  #zoom(factor, fixed) {
    const { x, y, width, height } = this.#svg.viewBox.baseVal;
    const at = fixed ?? { x: x + width / 2, y: y + height / 2 };
    const scale = clamp(this.#scale() * factor, 1, MOST_ZOOM);
    const share = this.#scale() / scale;
    this.#show(at.x - (at.x - x) * share, at.y - (at.y - y) * share, scale);
  }

  #scale() {
    return this.#whole.width / this.#svg.viewBox.baseVal.width;
  }

  /**
   * @param {number} x
   * @param {number} y
   * @param {number} scale
   */
  #show(x, y, scale) {
    const whole = this.#whole;
    const [width, height] = [whole.width / scale, whole.height / scale];
    const left = clamp(x, whole.x, whole.x + whole.width - width);
    const top = clamp(y, whole.y, whole.y + whole.height - height);
    this.#svg.setAttribute("viewBox", `${left} ${top} ${width} ${height}`);
    this.#svg.classList.toggle("zoomed", scale > 1.01);
    this.#slider.valueAsNumber = Math.log2(scale);
  }

  /** @param {MouseEvent} event */
  #pointAt({ clientX, clientY }) {
    return new DOMPoint(clientX, clientY).matrixTransform(this.#svg.getScreenCTM()?.inverse());
  }

  /** @param {WheelEvent} event */
  #onWheel(event) {
    // With nothing to zoom out of, the page scrolls.
    if (event.deltaY > 0 && !this.#svg.classList.contains("zoomed")) return;
    event.preventDefault();
    this.#zoom(event.deltaY > 0 ? 0.8 : 1.25, this.#pointAt(event));
  }

  /** @param {PointerEvent} press */
  #drag(press) {
    const [held, released] = [this.#pointAt(press), new AbortController()];
    const { signal } = released;
    const move = (/** @type {PointerEvent} */ event) => {
      if (Math.hypot(event.clientX - press.clientX, event.clientY - press.clientY) < LEAST_DRAG) return;
      // This also keeps the release from picking a node.
      this.#svg.setPointerCapture(event.pointerId);
      const [now, { x, y }] = [this.#pointAt(event), this.#svg.viewBox.baseVal];
      this.#show(x + held.x - now.x, y + held.y - now.y, this.#scale());
    };
    addEventListener("pointermove", move, { signal });
    for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => released.abort(), { signal });
  }
}

/**
 * @param {number} value
 * @param {number} least
 * @param {number} most
 */
function clamp(value, least, most) {
  return Math.min(Math.max(value, least), most);
}
