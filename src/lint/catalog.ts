import type { AnyRule } from "./rule";
import { accelerateDeepspeed } from "./rules/accelerate-deepspeed";
import { acceleratePrecision } from "./rules/accelerate-precision";
import { autocastScope } from "./rules/autocast-scope";
import { checkpointOmitsScaler } from "./rules/checkpoint-omits-scaler";
import { clipBeforeUnscale } from "./rules/clip-before-unscale";
import { configSyntax } from "./rules/config-syntax";
import { deepspeedBothPrecisions } from "./rules/deepspeed-both-precisions";
import { deepspeedDtypes } from "./rules/deepspeed-dtypes";
import { deepspeedLossScale } from "./rules/deepspeed-loss-scale";
import { deepspeedOffload } from "./rules/deepspeed-offload";
import { epsUnderflow } from "./rules/eps-underflow";
import { fp8Dimensions } from "./rules/fp8-dimensions";
import { fp16WithoutScaler } from "./rules/fp16-without-scaler";
import { maskOverflow } from "./rules/mask-overflow";
import { positionsIn16Bits } from "./rules/positions-in-16-bits";
import { scalerFp16Parameters } from "./rules/scaler-fp16-parameters";

/** In the order of the reference page. */
export const RULES: readonly AnyRule[] = [
  clipBeforeUnscale,
  autocastScope,
  fp16WithoutScaler,
  scalerFp16Parameters,
  checkpointOmitsScaler,
  epsUnderflow,
  maskOverflow,
  positionsIn16Bits,
  fp8Dimensions,
  configSyntax,
  deepspeedBothPrecisions,
  deepspeedLossScale,
  deepspeedDtypes,
  deepspeedOffload,
  acceleratePrecision,
  accelerateDeepspeed,
];
