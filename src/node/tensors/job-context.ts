import type { Bfloat16Kernel } from "../../numeric/bfloat16-kernel";
import type { Kernels } from "../../numeric/kernels";
import type { Progress } from "../../numeric/tensor";

export interface JobContext<Part = never> {
  kernels: Kernels;
  bfloat16: Bfloat16Kernel;
  progress: Progress;
  /** Hands over a piece of the answer while the job goes on: in a batch, unless it is urgent. */
  emit(part: Part, isUrgent?: boolean): void;
}
