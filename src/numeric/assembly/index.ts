// The kernels' exports. `../kernels.ts` is their only caller and documents each one.
export {
  BINADES,
  CAPACITY,
  PEAKS,
  QUANTIZED,
  RAW,
  RESULTS,
  SCALES,
  TABLE,
  VALUES,
} from "./memory";
export * from "./quantizers";
export * from "./statistics";
export { widenBfloat16, widenCodes, widenFloat16, widenFloat64 } from "./widen";
