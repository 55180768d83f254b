// Shows the images and sounds in a reply. In JSON they are base64, and are told by their first bytes.

import { bytesOf } from "./controls.js";
import { byId, element } from "./dom.js";
import { counted } from "./format.js";

const MOST_SHOWN = 24;
const MOST_JOINED_BYTES = 64 << 20;
/** SVG is left out, because it can hold scripts. */
const SIGNATURES = [
  [/^\x89PNG\r\n/, "image/png"],
  [/^\xff\xd8\xff/, "image/jpeg"],
  [/^GIF8[79]a/, "image/gif"],
  [/^RIFF[^]{4}WEBP/, "image/webp"],
  [/^RIFF[^]{4}WAVE/, "audio/wav"],
  [/^OggS\0/, "audio/ogg"],
  [/^fLaC/, "audio/flac"],
  [/^ID3[\2\3\4]|^\xff[\xfb\xf3\xf2]/, "audio/mpeg"],
];
/** An escaped quote is inside a text, and so begins nothing. */
const BASE64_STRING = /(?<!\\)"([A-Za-z0-9+/]{24}[A-Za-z0-9+/]*={0,2})"/g;

export class Media {
  #streams;
  /** A stream may give one sound in pieces, of which only the first has a signature. */
  #sound = null;

  constructor(streams) {
    this.#streams = streams;
  }

  /** Gives the JSON with a short note in the place of each file that is now shown. */
  take(json) {
    return json.replace(BASE64_STRING, (whole, base64) => {
      if (base64.length % 4) return whole;
      const type = SIGNATURES.find(([signature]) => signature.test(atob(base64.slice(0, 24))))?.[1];
      const isPiece = this.#streams && whole === json;
      if (!type && !(isPiece && this.#sound)) return whole;
      const bytes = bytesOf(base64);
      if (type) {
        const shown = show(new Blob([bytes], { type }));
        this.#sound = isPiece && type.startsWith("audio") ? { shown, type, pieces: [], size: 0 } : null;
      }
      if (isPiece && this.#sound && (this.#sound.size += bytes.length) <= MOST_JOINED_BYTES) this.#sound.pieces.push(bytes);
      return JSON.stringify(`(${type ?? this.#sound.type}, ${counted(bytes.length, "byte")})`);
    });
  }

  end() {
    if (!(this.#sound?.pieces.length > 1)) return;
    const { shown, type, pieces } = this.#sound;
    URL.revokeObjectURL(shown.src);
    shown.src = URL.createObjectURL(new Blob(pieces, { type }));
  }
}

function show(blob) {
  const src = URL.createObjectURL(blob);
  const isImage = blob.type.startsWith("image");
  const shown = isImage ? element("img", { src, alt: "An image in the reply" }) : element("audio", { src, controls: "" });
  byId("media").append(shown);
  keepMedia(MOST_SHOWN);
  return shown;
}

export function keepMedia(count) {
  for (const media = byId("media"); media.childElementCount > count; media.firstChild.remove())
    URL.revokeObjectURL(media.firstChild.src);
}
