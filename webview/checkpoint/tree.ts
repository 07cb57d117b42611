import type { TensorEntry } from "../../src/checkpoint/checkpoint";
import type { Statistics } from "../../src/numeric/statistics";
import { shortDtype } from "../../src/protocol/format";

export interface Leaf {
  label: string;
  parent: Group;
  tensor: TensorEntry;
  statistics?: Statistics;
  /** What a search looks in. */
  text: string;
}

/** The tensors whose names share a dotted prefix. */
export interface Group {
  label: string;
  parent?: Group;
  children: (Group | Leaf)[];
  groups?: Map<string, Group>;
  tensors: number;
  bytes: number;
  /** Each is undefined if they are not all alike. */
  dtype?: string;
  parameter?: string;
  /** How many of the tensors have been read, and how many of those hold NaN or Inf. */
  read: number;
  nonFinite: number;
  /** Undefined until the user chooses. */
  isOpen?: boolean;
}

export interface Row {
  node: Group | Leaf;
  /** With those of any groups above it that hold nothing else. */
  label: string;
  depth: number;
  isOpen?: boolean;
}

/** A checkpoint of up to this many tensors opens unfolded. */
const FEW_TENSORS = 400;
/** Further dots in a name are not worth a level each. */
const MAX_DEPTH = 24;

const newGroup = (label: string, parent?: Group): Group => ({
  label,
  parent,
  children: [],
  tensors: 0,
  bytes: 0,
  read: 0,
  nonFinite: 0,
});

/** Grows in place as batches arrive, so that no step takes time in proportion to the whole. */
export class TensorTree {
  readonly root = newGroup("");
  /** In the listing's order. */
  readonly leaves: Leaf[] = [];
  /** Rises whenever `rows` would answer differently. */
  revision = 0;

  add(tensors: TensorEntry[]): void {
    for (const tensor of tensors) {
      const parts = tensor.name.split(".");
      const label = parts.splice(Math.min(parts.length - 1, MAX_DEPTH)).join(".");
      const parent = parts.reduce(childGroup, this.root);
      const leaf = {
        label,
        parent,
        tensor,
        text: `${tensor.name} ${tensor.parameter ?? ""} ${shortDtype(tensor.dtype)}`.toLowerCase(),
      };
      parent.children.push(leaf);
      this.leaves.push(leaf);
      for (let group: Group | undefined = parent; group; group = group.parent) {
        const isFirst = group.tensors++ === 0;
        for (const key of ["dtype", "parameter"] as const) {
          group[key] = isFirst || group[key] === tensor[key] ? tensor[key] : undefined;
        }
        group.bytes += tensor.bytes;
      }
    }
    this.revision++;
  }

  measure(place: number, statistics: Statistics): void {
    const leaf = this.leaves[place];
    if (!leaf) return;
    leaf.statistics = statistics;
    for (let group: Group | undefined = leaf.parent; group; group = group.parent) {
      group.read++;
      if (holdsNonFinite(leaf)) group.nonFinite++;
    }
  }

  setOpen(group: Group, isOpen: boolean): void {
    group.isOpen = isOpen;
    this.revision++;
  }

  /** Opens the groups above a tensor. */
  reveal(name: string): void {
    for (let group = this.find(name)?.parent; group; group = group.parent)
      this.setOpen(group, true);
  }

  find(name: string): Leaf | undefined {
    return this.leaves.find(({ tensor }) => tensor.name === name);
  }

  rows(): Row[] {
    const rows: Row[] = [];
    const visit = ({ children }: Group, depth: number) => {
      for (let node of children) {
        let { label } = node;
        while ("children" in node && node.children.length === 1) {
          node = node.children[0] as Group | Leaf;
          label += `.${node.label}`;
        }
        if (!("children" in node)) {
          rows.push({ node, label, depth });
          continue;
        }
        const isOpen =
          node.isOpen ??
          (this.leaves.length <= FEW_TENSORS || (depth === 0 && children.length <= 3));
        rows.push({ node, label, depth, isOpen });
        if (isOpen) visit(node, depth + 1);
      }
    };
    visit(this.root, 0);
    return rows;
  }

  /** The tensors whose name or dtype holds every word of the query, under their full names. */
  search(query: string, onlyNonFinite: boolean): Row[] {
    const words = query.toLowerCase().split(/\s+/).filter(Boolean);
    return (
      this.leaves
        .filter((leaf) => !onlyNonFinite || holdsNonFinite(leaf))
        // torch's name must match whole, or "float16" would find bfloat16 too.
        .filter(({ tensor, text }) =>
          words.every((word) => word === tensor.dtype || text.includes(word)),
        )
        .map((node) => ({ node, label: node.tensor.name, depth: 0 }))
    );
  }
}

function childGroup(parent: Group, label: string): Group {
  parent.groups ??= new Map();
  let group = parent.groups.get(label);
  if (!group) {
    group = newGroup(label, parent);
    parent.groups.set(label, group);
    parent.children.push(group);
  }
  return group;
}

export function holdsNonFinite({ statistics }: Leaf): boolean {
  return statistics !== undefined && statistics.nan + statistics.inf > 0;
}
