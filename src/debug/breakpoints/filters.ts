// The checkboxes of the Breakpoints view.
import type { DebugProtocol as Dap } from "@vscode/debugprotocol";

export const NON_FINITE = "nonFinite";
/** The only one that the adapter judges itself: a rank that has failed cannot. */
export const RANK_FAILURE = "rankFailure";

const conditional = (example: string) => ({
  supportsCondition: true,
  conditionDescription: `For instance: ${example}`,
});

export const FILTERS: Dap.ExceptionBreakpointsFilter[] = [
  {
    filter: NON_FINITE,
    label: "NaN/Inf",
    description:
      "Stop where a value first goes non-finite. Masks and a loss scaler's routine skips do not count.",
    default: true,
    ...conditional('step > 500 and layer == "blocks.*"'),
  },
  {
    filter: "silent",
    label: "Silent faults",
    description: "Stop at each new error or warning in which everything stays finite.",
    ...conditional('kind != "low-headroom"'),
  },
  {
    filter: "skipped",
    label: "Skipped steps",
    description: "Stop where the loss scaler skips an update, routine or not.",
    ...conditional("loss_scale < 1024 and hits > 3"),
  },
  {
    filter: "spike",
    label: "Loss spikes",
    description: "Stop where the loss jumps far above its recent level and noise.",
    ...conditional("step > 500 and loss > 4"),
  },
  {
    filter: RANK_FAILURE,
    label: "Rank failures",
    description: "When a rank raises or is killed, show why, and pause the ranks that survive.",
    ...conditional('kind == "out-of-memory" or rank == 0'),
  },
];
