import type { Kernels } from "../../numeric/kernels";
import type { Progress } from "../../numeric/tensor";

export interface JobContext<Part = never> {
  kernels: Kernels;
  progress: Progress;
  /** Hands over a piece of the answer while the job goes on. */
  emit(part: Part): void;
}
