// Python's `bytes` inside a pickle. Protocol 2, torch's default, has no instruction for them: it
// writes each byte as a Latin-1 character, and that text as UTF-8.
import { damaged } from "../failures";
import { type ByteSource, memorySource, readBytes } from "../source";
import { readByBlocks } from "../views/blocks";
import { Instance, type Pickled, Unread } from "./pickled";

const BLOCK_BYTES = 2 ** 20;

export interface Bytes {
  /** How much of the file they take, which is their number or up to twice that. */
  storedSize: number;
  /** Asking for its `size` may read all of it. */
  source: ByteSource;
}

/** Undefined if `value` is not a `bytes`. `file` is for messages. */
export function bytesOf(file: string, value: Pickled | undefined): Bytes | undefined {
  if (value instanceof Unread) {
    return value.isText ? undefined : { storedSize: value.bytes.size, source: value.bytes };
  }
  if (!(value instanceof Instance)) return undefined;
  const [first, encoding] = value.args;
  if (value.kind === "bytearray" && first instanceof Instance && first.kind === "encode") {
    return bytesOf(file, first);
  }
  if (!/^(encode|bytearray)$/.test(value.kind) || !/^latin-?1$/.test(String(encoding))) {
    return undefined;
  }
  if (first instanceof Unread) {
    return { storedSize: first.bytes.size, source: latin1(first.bytes) };
  }
  if (typeof first !== "string") return undefined;
  const bytes = new Uint8Array(first.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = first.charCodeAt(i);
  return { storedSize: bytes.length, source: memorySource(file, bytes) };
}

/** The code points of UTF-8 text, none of which is above 255, read by range. */
function latin1(text: ByteSource): ByteSource {
  /** Where in the text each block begins, as far as that is known. */
  const starts = [0];
  let size: number | undefined;

  function decode(block: number): Uint8Array {
    const from = starts[block] as number;
    const input = readBytes(text, from, Math.min(2 * BLOCK_BYTES, text.size - from));
    const output = new Uint8Array(Math.min(BLOCK_BYTES, input.length));
    let [read, written] = [0, 0];
    while (read < input.length && written < output.length) {
      const lead = input[read++] as number;
      output[written++] = lead < 0x80 ? lead : (lead << 6) | ((input[read++] as number) & 0x3f);
    }
    if (from + read < text.size) starts[block + 1] = from + read;
    else size = block * BLOCK_BYTES + written;
    return output.subarray(0, written);
  }

  function findStart(block: number): void {
    while (size === undefined && starts.length <= block) decode(starts.length - 1);
  }

  return {
    name: text.name,
    get size() {
      findStart(Infinity);
      return size as number;
    },
    readInto: readByBlocks((offset) => {
      const block = Math.floor(offset / BLOCK_BYTES);
      findStart(block);
      const bytes = block < starts.length ? decode(block) : new Uint8Array();
      if (offset < block * BLOCK_BYTES + bytes.length) return { start: block * BLOCK_BYTES, bytes };
      throw damaged("invalid-tensor", text.name, "an array has fewer bytes than its shape needs");
    }),
  };
}
