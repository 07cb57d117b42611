// bitsandbytes' int8 weights, and its 4-bit ones (nf4 and fp4).
import * as v from "valibot";
import { DTYPES } from "../../numeric/dtypes";
import { byteLength, elementCount, readElements, type Tensor } from "../../numeric/tensor";
import { readBytes } from "../source";
import { computed, present, type Scaled, type Scheme } from "./scheme";

const INT8_MAX = computed({ name: "127", shape: [] }, (values) => values.fill(127));

/** `SCB` holds the largest magnitude of each row. */
export const bitsandbytesInt8: Scheme = (stored, { find }) => {
  const { name, dtype, shape } = stored;
  const peaks = dtype === DTYPES.int8 && /weight$/.test(name) && find(`${name.slice(0, -6)}SCB`);
  if (!peaks) return undefined;
  const format = find(`${name}_format`);
  const quantized = { name, stored, parts: present(peaks, format) };
  if (format && readElements(format, 0, 1)[0] !== 0)
    return { ...quantized, obstacle: "an old bitsandbytes stored it in a GPU's tiled order" };
  const [rows, columns = 1] = shape;
  const fits = shape.length === 2 && elementCount(peaks.shape) === rows;
  const factors: Scaled["factors"] = [
    { operation: "multiply", tensor: peaks, block: fits ? [1, columns] : undefined },
    { operation: "divide", tensor: INT8_MAX, block: [...shape] },
  ];
  return { ...quantized, scaled: { codes: stored, factors } };
};

const Size = v.pipe(v.number(), v.safeInteger(), v.minValue(1));
const StateSchema = v.pipe(
  v.string(),
  v.parseJson(),
  v.object({
    shape: v.array(Size),
    blocksize: Size,
    nested_blocksize: v.optional(Size),
    nested_offset: v.optional(v.number(), 0),
  }),
);
type State = v.InferOutput<typeof StateSchema>;
type Part = (key: string) => Tensor | undefined;

const MAX_STATE_BYTES = 4096;

/** The codes are packed into a column of any dtype. A tensor of JSON gives the true shape. */
export const bitsandbytes4Bit: Scheme = (stored, { find, under }) => {
  const { name, shape } = stored;
  if (shape.length !== 2 || !shape.includes(1)) return undefined;
  const json = find(...["nf4", "fp4"].map((it) => `${name}.quant_state.bitsandbytes__${it}`));
  if (!json) return undefined;
  const text = new TextDecoder().decode(
    bytesOf(json, 0, Math.min(byteLength(json), MAX_STATE_BYTES)),
  );
  const state = v.safeParse(StateSchema, text);
  const part: Part = (key) => find(`${name}.${key}`);
  const scaled = state.success ? scaledOf(stored, state.output, part) : undefined;
  const obstacle = scaled ? undefined : "its bitsandbytes state does not fit it";
  return { name, stored, parts: [json, ...under(name)], scaled, obstacle };
};

function scaledOf(stored: Tensor, state: State, part: Part): Scaled | undefined {
  const { shape, blocksize } = state;
  const count = elementCount(shape);
  const table = floatsOf(part("quant_map"), 16);
  const peaks = peaksOf(Math.ceil(count / blocksize), state, part);
  if (!table || !peaks || byteLength(stored) !== Math.ceil(count / 2)) return undefined;
  const codes = computed({ name: stored.name, shape }, (values, start) => {
    const skipped = start % 2;
    const packed = bytesOf(stored, (start - skipped) / 2, Math.ceil((skipped + values.length) / 2));
    for (let i = 0; i < values.length; i++) {
      // The high half of a byte comes first.
      const byte = packed[(skipped + i) >> 1] as number;
      values[i] = table[(skipped + i) % 2 ? byte & 15 : byte >> 4] as number;
    }
  });
  // Not under its stored name, for the audit would take a block of zeros for lost values.
  const tensor = { ...peaks, name: "absmax" };
  return { codes, factors: [{ operation: "multiply", tensor, block: [blocksize], isFlat: true }] };
}

/** Each block's largest magnitude. Double quantization stores these in blocks of 8-bit codes. */
function peaksOf(count: number, state: State, part: Part): Tensor | undefined {
  const stored = part("absmax");
  if (!stored || elementCount(stored.shape) !== count) return undefined;
  const { nested_blocksize: block, nested_offset: mean } = state;
  if (block === undefined) return stored.dtype.kind === "float" ? stored : undefined;
  const [table, outer] = [floatsOf(part("nested_quant_map"), 256), part("nested_absmax")];
  if (!table || !outer || elementCount(outer.shape) !== Math.ceil(count / block)) return undefined;
  if (stored.dtype !== DTYPES.uint8) return undefined;
  return computed(stored, (values, start) => {
    const first = Math.floor(start / block);
    const scales = readElements(outer, first, Math.ceil(values.length / block) + 1);
    bytesOf(stored, start, values.length).forEach((code, i) => {
      const scale = Number(scales[Math.floor((start + i) / block) - first]);
      values[i] = Math.fround((table[code] as number) * scale) + Math.fround(mean);
    });
  });
}

function floatsOf(tensor: Tensor | undefined, count: number): number[] | undefined {
  if (!tensor || elementCount(tensor.shape) !== count) return undefined;
  return readElements(tensor, 0, count).map(Number);
}

function bytesOf(tensor: Tensor, offset: number, length: number): Uint8Array {
  return readBytes({ ...tensor, size: byteLength(tensor) }, offset, length);
}
