/** Far above any real model, and low enough that a hostile file is refused in seconds. */
export const LIMITS = {
  tensors: 2_000_000,
  dimensions: 64,
  jsonBytes: 100_000_000,
  zipDirectoryBytes: 256 * 2 ** 20,
  /** Compressed entries cannot be read by range, so each is inflated whole. */
  inflatedBytes: 256 * 2 ** 20,
  pickleInstructions: 20_000_000,
  nesting: 200,
  /** Visits to a dict or list by a second path. A few bytes of pickle can make billions. */
  repeats: 50_000,
  nameLength: 4096,
  /** Values of a sparse or expanded tensor, which cost its file nothing. */
  impliedValues: 2 ** 32,
} as const;

export function isSize(value: unknown): value is number {
  return Number.isSafeInteger(value) && (value as number) >= 0;
}

export function isShape(value: unknown): value is number[] {
  return Array.isArray(value) && value.length <= LIMITS.dimensions && value.every(isSize);
}
