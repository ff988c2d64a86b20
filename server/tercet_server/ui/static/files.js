// Reads the files that a user picks. The message of each error goes after the file's name.

import { element } from "./dom.js";
import { causeOf } from "./server.js";

const LONGEST_SIDE = 1536; // pixels; a full-size photo would fill the request size limit
const MAX_TEXT_BYTES = 2 ** 21;

export const isImage = (file) => file.type.startsWith("image/") && file.type !== "image/svg+xml";

/** UTF-8, or what a byte-order mark says. */
export function readText(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error("cannot be read"));
    reader.readAsText(file);
  });
}

/** `post(path, content)` asks the server, as a browser cannot tell a file's encoding. */
export async function readTextAttachment(file, post) {
  if (file.size > MAX_TEXT_BYTES) throw new Error("is over the limit of 2 MB for a text file");
  const { status, body } = await post("ui/text", file);
  if (status !== 200) throw new Error(status === 400 ? body.error.message : `could not be read: ${causeOf(body)}`);
  return { name: file.name, text: body.text.replace(/\r\n?/g, "\n") };
}

/** Returns a JPEG data URL: EXIF-rotated, on a white background, and scaled down to LONGEST_SIDE. */
export async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!bitmap) throw new Error("is not an image that this browser can read");
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.88);
}
