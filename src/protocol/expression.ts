// The syntax tree of a condition or a watch, as the probe receives it. It never sees the text.

export interface Range {
  start?: number;
  stop?: number;
  step?: number;
}

/** One pair of brackets. */
export type Subscript = (number | "..." | Range)[];

/** The probe decides what the path means. It may also be a layer's. */
export interface TensorNode {
  type: "tensor";
  path: string[];
  slices: Subscript[];
}

export interface FormatLimits {
  /** Magnitudes up to this round to zero. */
  flush: number;
  max: number;
  /** Half way from `max` to the next value that more exponents would give. */
  tie: number;
  tieOverflows: boolean;
}

export interface StatisticNode {
  type: "statistic";
  name: string;
  of: TensorNode;
  format?: FormatLimits;
  scaling?: string;
}

export type Scalar =
  | { type: "number"; value: number }
  | { type: "text"; value: string }
  | { type: "variable"; name: string }
  | { type: "unary"; op: "-" | "not" | "abs"; of: Scalar }
  | { type: "binary"; op: string; left: Scalar; right: Scalar }
  | StatisticNode;

export type Expression = Scalar | TensorNode;
