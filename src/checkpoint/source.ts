/**
 * Bytes that can be read by range. Reads block, which keeps the loops above them plain and fast,
 * so a front uses sources only inside a worker.
 */
export interface ByteSource {
  /** What messages call it. */
  name: string;
  size: number;
  /** Fills all of `target` from `position` on, or throws. */
  readInto(target: Uint8Array, position: number): void;
}

export function memorySource(name: string, bytes: Uint8Array): ByteSource {
  return {
    name,
    size: bytes.length,
    readInto(target, position) {
      const end = position + target.length;
      if (end > bytes.length) throw new RangeError(`Read to byte ${end}, past the end of ${name}.`);
      target.set(bytes.subarray(position, end));
    },
  };
}

export function readBytes(source: ByteSource, position: number, length: number): Uint8Array {
  const bytes = new Uint8Array(length);
  source.readInto(bytes, position);
  return bytes;
}
