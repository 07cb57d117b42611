import type { Fp8Question } from "../quantize/effect";
import type { Explanation } from "../quantize/explain";
import type { LayerRanking } from "../quantize/layer/rank";
import type { ModelTable } from "../quantize/model/table";
import type { TensorReport } from "../quantize/report";

export interface CheckedTensors {
  /** From a live layer's capture, like the notes and the layer. */
  step?: string;
  note?: string;
  layer?: LayerRanking;
  tensors: (TensorReport & { note?: string })[];
}

export type CheckState =
  /** The trainer has not sent the tensors yet. */
  | { phase: "waiting" }
  | { phase: "checking"; fraction: number }
  | { phase: "cancelled" }
  /** "outdated": the checked file has changed or gone. */
  | { phase: "failed" | "outdated"; message: string }
  | ({ phase: "done"; hasAllRecipes: boolean } & CheckedTensors);

/** The answer to an `explain` request. */
export interface Explained {
  tensor: string;
  recipe: string;
  outcome: { explanation: Explanation } | { message: string };
}

/** Each message holds the page's whole state. */
export type ToCheckPage = { title: string; explained?: Explained } & CheckState;

export type FromCheckPage =
  | { type: "ready" | "cancel" | "again" | "allRecipes" }
  | { type: "explain"; tensor: string; recipe: string }
  | { type: "copy"; text: string };

/** The Check All Layers page. Rows show as they come, and stay after a cancel or a failure. */
export interface ToModelPage {
  title: string;
  table: ModelTable;
  /** What a live check asks. */
  question: Fp8Question;
  progress:
    | { phase: "checking"; fraction: number }
    | { phase: "done" | "cancelled" }
    | { phase: "failed" | "outdated"; message: string };
}

export type FromModelPage =
  | { type: "ready" | "cancel" | "again" }
  | { type: "ask"; question: Fp8Question }
  | { type: "open"; name: string }
  | { type: "export"; format: "json" | "markdown" }
  | { type: "copy"; text: string };
