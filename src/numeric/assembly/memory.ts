// Fixed buffers: the kernels never allocate, so the host's views of them stay valid.

/** Values in a chunk. Its stored bytes and its float32 copy fit in a core's L2 cache together. */
export const CAPACITY: i32 = 32768;

/** A vector may start at a buffer's last value and reach past it. */
const SLACK: i32 = 64;

export const RAW: usize = memory.data(CAPACITY * 8 + SLACK, 16);
export const VALUES: usize = memory.data(CAPACITY * 4 + SLACK, 16);
export const QUANTIZED: usize = memory.data(CAPACITY * 4 + SLACK, 16);
export const SCALES: usize = memory.data(CAPACITY * 4 + SLACK, 16);
export const PEAKS: usize = memory.data(CAPACITY * 4 + SLACK, 16);
export const TABLE: usize = memory.data(256 * 4, 16);
export const BINADES: usize = memory.data(2048 * 4, 16);
export const RESULTS: usize = memory.data(8 * 8, 16);

export function setResult(index: i32, value: f64): void {
  store<f64>(RESULTS + index * 8, value);
}
