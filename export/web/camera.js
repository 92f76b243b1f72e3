// The device's camera, as a source of frames and photos.

import { createElement, encodeCanvas } from "./dom.js";

const STREAM_WIDTH = 640;
const FRAME_WIDTH = 320; // Preprocessing a full-size frame would take longer than the model.

export class Camera {
  facingMode = "environment";

  /** @param {HTMLVideoElement} video Shows the stream. */
  constructor(video) {
    this.video = video;
  }

  get isOn() {
    return Boolean(this.video.srcObject);
  }

  /** Starts a new stream. Rejects if there is no camera, or if the user denies access. */
  async start() {
    this.stop();
    const constraints = { video: { facingMode: this.facingMode, width: { ideal: STREAM_WIDTH } } };
    try {
      this.video.srcObject = await navigator.mediaDevices.getUserMedia(constraints);
      await this.video.play();
    } catch (cause) {
      this.stop();
      throw new Error("No camera. Allow it in the browser's settings, or upload pictures.", { cause });
    }
  }

  /** Restarts the stream with the other of the front and rear cameras. */
  switchFacingMode() {
    this.facingMode = this.facingMode === "user" ? "environment" : "user";
    return this.start();
  }

  /** Stops the stream, if there is one. */
  stop() {
    for (const track of this.video.srcObject?.getTracks() ?? []) track.stop();
    this.video.srcObject = null;
  }

  /** @returns {Promise<ImageBitmap>} The current frame, downsampled for live classification. */
  captureFrame() {
    return createImageBitmap(this.video, { resizeWidth: FRAME_WIDTH, resizeQuality: "medium" });
  }

  /** @returns {Promise<File>} The current frame, as a full-size JPEG. */
  capturePhoto() {
    if (!this.isOn) throw new Error("Start the camera first, or upload pictures.");
    const canvas = createElement("canvas", { width: this.video.videoWidth, height: this.video.videoHeight });
    canvas.getContext("2d").drawImage(this.video, 0, 0);
    return encodeCanvas(canvas, "photo.jpg", "image/jpeg");
  }
}
