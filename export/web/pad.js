// A square canvas to draw on with a finger, a stylus or a mouse.

const STROKE_WIDTH = 1 / 24; // As a fraction of the canvas's width; about that of the drawing datasets.
const MIN_SEGMENT_LENGTH = 0.01; // A segment of zero length would draw no dot.

export class DrawingPad {
  #activePointerId = null;
  #lastPoint = null;

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {() => void} onStrokeEnd
   */
  constructor(canvas, onStrokeEnd) {
    this.canvas = canvas;
    this.context = canvas.getContext("2d");
    this.clear(false);
    // Otherwise a quick stroke counts as a fling, and the browser discards the next tap.
    for (const type of ["touchstart", "touchmove"]) {
      canvas.addEventListener(type, (event) => event.preventDefault(), { passive: false });
    }
    canvas.addEventListener("pointerdown", (event) => {
      // Ignores a second finger, a palm and the other mouse buttons.
      if (!event.isPrimary || this.#activePointerId !== null || event.button) return;
      this.#activePointerId = event.pointerId;
      canvas.setPointerCapture(event.pointerId);
      this.#lastPoint = null;
      this.#drawSegment(event);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (event.pointerId === this.#activePointerId) this.#drawSegment(event);
    });
    canvas.addEventListener("lostpointercapture", (event) => {
      if (event.pointerId !== this.#activePointerId) return;
      this.#activePointerId = null;
      onStrokeEnd();
    });
  }

  /**
   * Erases the drawing.
   *
   * @param {boolean} [isDark] Whether to draw white on black from now on.
   */
  clear(isDark = this.isDark) {
    this.isDark = isDark;
    this.isBlank = true;
    this.context.fillStyle = isDark ? "black" : "white";
    this.context.fillRect(0, 0, this.canvas.width, this.canvas.height);
  }

  #drawSegment({ clientX, clientY }) {
    const { canvas, context } = this;
    const bounds = canvas.getBoundingClientRect();
    const scale = canvas.width / bounds.width;
    const point = [(clientX - bounds.left) * scale, (clientY - bounds.top) * scale];
    context.strokeStyle = this.isDark ? "white" : "black";
    context.lineWidth = canvas.width * STROKE_WIDTH;
    context.lineCap = "round";
    context.beginPath();
    context.moveTo(...(this.#lastPoint ?? point));
    context.lineTo(point[0] + MIN_SEGMENT_LENGTH, point[1]);
    context.stroke();
    this.#lastPoint = point;
    this.isBlank = false;
  }
}
