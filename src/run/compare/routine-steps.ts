// A short cut for reading a record in full. Nearly every line is an ordinary step among others,
// which only the full record needs: the rest of a process does as well with a thinned record.
import { ABSENT, type FullRecord } from "./full-record";

const NUMBER = String.raw`-?\d+(?:\.\d+)?(?:e[-+]?\d+)?`;
const FIGURES = ["loss", "gradNorm", "unclippedGradNorm", "lossScale", "learningRate"];
/** As the probe writes it, and followed by another step. Any other line is parsed as JSON. */
const ROUTINE_STEP = new RegExp(
  String.raw`\{"type":"step","seq":\d+,"time":${NUMBER},"step":(\d{1,15})(?:,"optimizer":(\d{1,4}))?` +
    FIGURES.map((name) => `(?:,"${name}":(${NUMBER}))?`).join("") +
    String.raw`\}\n(?=\{"type":"step")`,
  "y",
);
/** So many lines of each piece, and after each other event, go the usual way. */
const LEADING_LINES = 2;
/** Clocks are aligned, and restarts told, by a process's first steps. */
const FIRST_STEPS = 256;

/** Adds the routine steps in a piece of a record to `full`, and passes on the text between them. */
export function takeRoutineSteps(
  text: string,
  full: FullRecord,
  rest: { onText(text: string): void; onTaken(): void },
): void {
  const figure = (digits: string | undefined) => (digits === undefined ? ABSENT : Number(digits));
  let [passed, at, streak] = [0, 0, 0];
  while (at < text.length) {
    ROUTINE_STEP.lastIndex = at;
    const found = ROUTINE_STEP.exec(text);
    const end = found ? ROUTINE_STEP.lastIndex : text.indexOf("\n", at) + 1 || text.length;
    streak = found ? streak + 1 : 0;
    if (found && streak > LEADING_LINES) {
      if (passed < at) rest.onText(text.slice(passed, at));
      passed = at;
      if (full.length >= FIRST_STEPS) {
        const steps = full.open(Number(found[2] ?? 0), Number(found[1]));
        steps.loss.push(figure(found[3]));
        steps.gradNorm.push(figure(found[4]));
        steps.unclippedGradNorm.push(figure(found[5]));
        steps.lossScale.push(figure(found[6]));
        steps.learningRate.push(figure(found[7]));
        rest.onTaken();
        passed = end;
      }
    }
    at = end;
  }
  if (passed < text.length) rest.onText(text.slice(passed));
}
