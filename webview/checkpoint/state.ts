import type { Header } from "../../src/checkpoint/checkpoint";
import type { TensorDiff } from "../../src/checkpoint/diff/diff";
import type { Cells, Picture } from "../../src/checkpoint/picture";
import { elementCount } from "../../src/numeric/tensor";
import type {
  DiffState,
  FromCheckpointPage,
  ScanState,
  ToCheckpointPage,
  Work,
} from "../../src/protocol/checkpoint-page";
import { holdsNonFinite, TensorTree } from "./tree";

export interface Selection {
  name: string;
  picture: Work<Picture>;
  cells?: Cells;
  /** The row-major index of the value whose bits are shown. */
  index: number;
  /** Goes to the first NaN, or else the first Inf, once the picture tells where that is. */
  seeksNonFinite: boolean;
}

export interface Comparison {
  a: string;
  b: string;
  rows: TensorDiff[];
  diff: DiffState;
}

export interface DtypeTotal {
  dtype: string;
  tensors: number;
  values: number;
  bytes: number;
}

const STARTING = { phase: "running", fraction: 0 } as const;

/** Changed in place, since copying 200,000 entries for each batch would stall the page. */
export class State {
  header?: Header;
  tree = new TensorTree();
  dtypes = new Map<string, DtypeTotal>();
  scan: ScanState = STARTING;
  selection?: Selection;
  comparison?: Comparison;

  constructor(
    readonly post: (message: FromCheckpointPage) => void,
    readonly changed: () => void,
  ) {}

  receive(message: ToCheckpointPage): void {
    const { selection, comparison } = this;
    switch (message.type) {
      case "reset":
        Object.assign(this, {
          header: undefined,
          tree: new TensorTree(),
          dtypes: new Map(),
          scan: STARTING,
        });
        break;
      case "header":
        this.header = message.header;
        // The file was read again, and what is drawn is of the old one.
        if (selection) this.select(selection.name);
        break;
      case "tensors":
        this.tree.add(message.tensors);
        for (const { dtype, shape, bytes } of message.tensors) {
          const total = this.dtypes.get(dtype) ?? { dtype, tensors: 0, values: 0, bytes: 0 };
          total.tensors++;
          total.values += elementCount(shape);
          total.bytes += bytes;
          this.dtypes.set(dtype, total);
        }
        break;
      case "statistics":
        for (const [place, statistics] of message.statistics) this.tree.measure(place, statistics);
        break;
      case "scan":
        this.scan = message.scan;
        if (this.scan.phase === "done" && this.scan.isLoneTensor && !selection) {
          const [only] = this.tree.leaves;
          if (only) this.select(only.tensor.name, true);
        }
        break;
      case "picture":
        if (selection?.name === message.tensor) this.showPicture(selection, message.picture);
        break;
      case "cells":
        if (selection?.name === message.tensor) selection.cells = message.cells;
        break;
      case "comparing":
        this.comparison = { a: message.a, b: message.b, rows: [], diff: STARTING };
        break;
      case "diffRows":
        comparison?.rows.push(...message.rows);
        break;
      case "diff":
        if (comparison) comparison.diff = message.diff;
        if (comparison && message.diff.phase === "outdated") comparison.rows = [];
        break;
    }
    this.changed();
  }

  select(name: string, seeksNonFinite = false): void {
    this.selection = { name, picture: STARTING, index: 0, seeksNonFinite };
    this.tree.reveal(name);
    this.post({ type: "select", tensor: name });
    this.goTo(0);
  }

  deselect(): void {
    this.selection = undefined;
    this.post({ type: "deselect" });
    this.changed();
  }

  /** In the first tensor that has a NaN, or else an Inf. */
  goToFirstNonFinite(): void {
    const { leaves } = this.tree;
    const leaf = leaves.find((it) => it.statistics?.nan) ?? leaves.find(holdsNonFinite);
    if (leaf) this.select(leaf.tensor.name, true);
  }

  /** The user's own choice, which the jump to the first NaN must not undo. */
  pick(index: number): void {
    if (this.selection) this.selection.seeksNonFinite = false;
    this.goTo(index);
  }

  private goTo(index: number): void {
    const { selection } = this;
    if (!selection) return;
    selection.index = index;
    const isShown = selection.cells?.rows.some((row) => row.some((cell) => cell.index === index));
    if (!isShown) this.post({ type: "cells", tensor: selection.name, index });
    this.changed();
  }

  stopComparing(): void {
    this.comparison = undefined;
    this.post({ type: "stopComparing" });
    this.changed();
  }

  private showPicture(selection: Selection, picture: Work<Picture>): void {
    selection.picture = picture;
    if (picture.phase !== "done" || !selection.seeksNonFinite) return;
    this.goTo(Math.max(0, picture.firstNan >= 0 ? picture.firstNan : picture.firstInf));
  }
}
