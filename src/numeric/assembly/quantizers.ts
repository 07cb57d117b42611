// The kernels behind `../quantizer.ts`, `../code-counter.ts` and `../multiplier.ts`.
export { COUNT_TABLES, COUNTS, countCodes, largestCodes } from "./count";
export { LEFT, multiply, PANEL_DEPTH, PANEL_LINES, PRODUCT, RIGHT } from "./multiply";
export { columnPeaks, runPeaks, sumMagnitudes } from "./peaks";
export { INVERSES, measure, quantize, RESTORED, setFormat, setRounding } from "./quantize";
