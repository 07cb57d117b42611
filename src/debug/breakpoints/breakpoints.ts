import type { DebugProtocol as Dap } from "@vscode/debugprotocol";
import { parseConditions, readsLayer, readsTensors } from "../../expression/condition";
import { asFailure, Failure } from "../../failure";
import type { Binding, BreakpointSpec } from "../../protocol/debug-wire";
import { LAYER_PREFIX } from "../configuration";
import { FILTERS, NON_FINITE, RANK_FAILURE } from "./filters";

interface Wish {
  on: string;
  layer?: string;
  /** On this machine, and from 1. */
  file?: string;
  line?: number;
  condition?: string;
  hitCondition?: string;
}

interface Entry {
  id: number;
  wish: Wish;
  /** What to send, or why it cannot be sent. */
  parsed: BreakpointSpec | Failure;
  /** The status that the editor has. */
  shown?: string;
}

const WAITING = "Waiting for the trainer's next step, to find the layer.";

/** The editor's breakpoints of every kind, and where each stands with the trainer. */
export class Breakpoints {
  /** By the request that replaces them: "filters", "layers", or a source file's path. */
  private readonly groups = new Map<string, Entry[]>();
  private nextId = 1;
  private bindings: Binding[] = [];
  /** Set in a session where nothing can be hit, to the reason. */
  private inert?: string;

  constructor() {
    this.setFilters({ filters: [NON_FINITE] });
  }

  setFilters({ filters, filterOptions = [] }: Dap.SetExceptionBreakpointsArguments): number[] {
    return this.replace("filters", [
      ...filters.map((on) => ({ on })),
      ...filterOptions.map(({ filterId, condition }) => ({ on: filterId, condition })),
    ]);
  }

  /** The prefix keeps a Python debugger, which gets the same list, from taking one for its own. */
  setLayers(breakpoints: Dap.FunctionBreakpoint[]): number[] {
    const wishes = breakpoints.map(({ name, condition, hitCondition }) => {
      const layer = name.startsWith(LAYER_PREFIX) ? name.slice(LAYER_PREFIX.length) : name;
      return { on: "layer", layer: layer.trim(), condition, hitCondition };
    });
    return this.replace("layers", wishes);
  }

  setLines(file: string, breakpoints: Dap.SourceBreakpoint[]): number[] {
    const wishes = breakpoints.map(({ line, condition, hitCondition }) => {
      return { on: "line", file, line, condition, hitCondition };
    });
    return this.replace(`file ${file}`, wishes);
  }

  /** With files as this machine names them. */
  get specs(): BreakpointSpec[] {
    return this.entries.flatMap(({ parsed }) => (parsed instanceof Failure ? [] : parsed));
  }

  /** Whether any of these awaits the trainer's word. */
  isPending(ids: number[]): boolean {
    return this.entries.some((it) => ids.includes(it.id) && this.statusOf(it).reason === "pending");
  }

  /** For the response to the request that set them. */
  show(ids: number[]): Dap.Breakpoint[] {
    return ids.map((id) => {
      const entry = this.entries.find((it) => it.id === id);
      if (!entry) return { id, verified: false };
      entry.shown = JSON.stringify(this.statusOf(entry));
      return this.statusOf(entry);
    });
  }

  /** Takes what every rank has said, and returns the breakpoints that the editor must redraw. */
  bind(bindings: Binding[]): Dap.Breakpoint[] {
    this.bindings = bindings;
    const stale = (it: Entry) => it.shown && it.shown !== JSON.stringify(this.statusOf(it));
    return this.show(this.entries.filter(stale).map(({ id }) => id));
  }

  disable(reason: string): Dap.Breakpoint[] {
    this.inert = reason;
    return this.bind([]);
  }

  private get entries(): Entry[] {
    return [...this.groups.values()].flat();
  }

  /** One that is as it was keeps its id, and so its hit count. */
  private replace(group: string, wishes: Wish[]): number[] {
    const old = new Map(this.groups.get(group)?.map((it) => [JSON.stringify(it.wish), it]));
    const entries = wishes.map((wish) => {
      const known = old.get(JSON.stringify(wish));
      old.delete(JSON.stringify(wish));
      const id = known?.id ?? this.nextId++;
      return known ?? { id, wish, parsed: parse(id, wish) };
    });
    this.groups.set(group, entries);
    return entries.map(({ id }) => id);
  }

  private statusOf({ id, wish: { on, line }, parsed }: Entry): Dap.Breakpoint {
    const failed = (message?: string) => ({
      id,
      line,
      verified: false,
      reason: "failed" as const,
      message,
    });
    const needsLayer = on === "layer" || on === "line";
    if (parsed instanceof Failure) return failed(parsed.message);
    if (this.inert && needsLayer) return failed(this.inert);
    // Ranks may hold different layers, as the stages of a pipeline do.
    const said = this.bindings.filter((it) => it.id === id);
    if (said.some((it) => it.verified) || (said.length === 0 && !needsLayer)) {
      return { id, line, verified: true };
    }
    if (said.length > 0) return failed(said[0]?.message);
    return { id, line, verified: false, reason: "pending", message: WAITING };
  }
}

function parse(id: number, { condition, hitCondition, ...place }: Wish): Entry["parsed"] {
  if (place.layer === undefined && !place.file && !FILTERS.some((it) => it.filter === place.on)) {
    return new Failure("unknown-breakpoint", "Ulpscope cannot stop for this.");
  }
  try {
    const conditions = parseConditions(condition, hitCondition);
    const trees = [conditions.condition, conditions.hitCondition];
    if (place.on === RANK_FAILURE && trees.some((it) => readsTensors(it) || readsLayer(it))) {
      const message =
        "A rank that has failed has no tensors or layer. Use rank, step, kind, loss or hits.";
      return new Failure("bad-expression", message);
    }
    return { id, ...place, ...conditions };
  } catch (error) {
    return asFailure(error);
  }
}
