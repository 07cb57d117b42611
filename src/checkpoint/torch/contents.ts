// Finds and names every tensor in a pickled object, and turns the rest of it into metadata.
import { Failure } from "../../failure";
import { DTYPES } from "../../numeric/dtypes";
import { elementCount } from "../../numeric/tensor";
import { uncalled } from "../audit/gaps";
import {
  addDefects,
  type Checkpoint,
  dotted,
  emptyCheckpoint,
  type StoredTensor,
  withoutValues,
} from "../checkpoint";
import { overLimit } from "../failures";
import { LIMITS } from "../limits";
import { nameBySavedNames, nameByShape } from "../optimizer-names";
import { memorySource } from "../source";
import { type Archive, nestedArchive } from "./archive";
import { type Bytes, bytesOf } from "./bytes";
import {
  asOptimizerStateDict,
  isOtherObject,
  isStateDict,
  type Member,
  membersOf,
  stateOf,
  uncalledMethod,
  WRAPPER,
} from "./members";
import { dig, entriesOf, Global, type Instance, itemsOf, type Pickled } from "./pickled";
import { empty, tensorOf, unwrapped } from "./tensors";
import { asText, numbersIfNonFinite } from "./text";

// Metadata is for people to read. Rules need only its top levels, which are always kept.
export const MAX_METADATA = 5000;
const ALWAYS_KEPT_DEPTH = 2;
const MAX_PER_CONTAINER = 500;
const MAX_UNCALLED = 10;
/** Fewer bytes than this are taken for a hash, an id or the like, and not for values. */
const MIN_OPAQUE_BYTES = 1024;
/** Objects can refer to each other in chains of any length. Their names keep this much. */
const MAX_OBJECT_NAME = 1000;

/** Where the walk is, and what it does with what it finds there. */
interface Place {
  archive: Archive;
  path: string;
  depth: number;
  /** Otherwise tensors go to `unlisted`. */
  listsTensors: boolean;
  notesText: boolean;
  /** Inside a tensor subclass, whose objects describe it and are no state of their own. */
  isInTensor?: boolean;
  isInStateDict?: boolean;
}

/** `known` are tensors that the caller lists in some other form, and so are left out. */
export function contentsOf(
  archive: Archive,
  root = archive.root,
  known: Iterable<Pickled> = [],
): Checkpoint {
  const walk = new Walk(archive, new Set(known));
  const top = { archive, path: "", depth: 0, listsTensors: true, notesText: true };
  walk.visitMembers([["", root]], top);
  const constants = root === archive.root && archive.constants;
  if (constants && itemsOf(constants.root)?.length)
    walk.visitMembers([["constants", constants.root]], { ...top, archive: constants });
  walk.finish();
  nameByShape(walk.checkpoint.tensors);
  return walk.checkpoint;
}

/**
 * Dicts, lists and modules come first, then other objects, and then what is not listed. So a
 * weight has its model's name, though an optimizer object refers to it too.
 */
class Walk {
  readonly checkpoint: Checkpoint & { unlisted: StoredTensor[] };
  private readonly objects: [Pickled, Place][] = [];
  private readonly leftovers: [Member[], Place][] = [];
  private readonly ancestors = new Set<Pickled>();
  private readonly visited = new Set<Pickled>();
  private readonly names = new Set<string>();
  /** The tensors of the current object. Tied weights within it keep each of their names. */
  private found: Pickled[] = [];
  /** After the first round, nothing is gone into twice. */
  private isFirstRound = true;
  private repeats = 0;
  private items = 0;
  private uncalled = 0;

  constructor(
    { name, format, size }: Archive,
    private readonly known: Set<Pickled>,
  ) {
    this.checkpoint = { ...emptyCheckpoint(name, format), size, unlisted: [] };
  }

  finish(): void {
    this.isFirstRound = false;
    for (let [object, leftover] = [0, 0]; ; ) {
      for (const tensor of this.found) this.known.add(tensor);
      this.found = [];
      const [nextObject, nextLeftover] = [this.objects[object], this.leftovers[leftover]];
      if (nextObject) {
        object++;
        this.enter(...nextObject);
      } else if (nextLeftover) {
        leftover++;
        this.visitMembers(...nextLeftover);
      } else return;
    }
  }

  visitMembers(members: Member[], parent: Place): void {
    let notes = 0;
    members.forEach(([key, value], index) => {
      // Counted too, since one long list can be referred to many times.
      this.items += 1 + (itemsOf(value)?.length ?? 0);
      if (this.items > LIMITS.pickleInstructions) this.refuse(LIMITS.pickleInstructions, "items");
      const path = dotted(parent.path, typeof key === "string" ? key : (asText(key) ?? `${index}`));
      if (path.length > LIMITS.nameLength) this.refuse(LIMITS.nameLength, "characters in a name");
      const place = { ...parent, path };
      const text = asText(value);
      const isEmptyRoot = path === "" && text === "{}";
      if (text !== undefined && !isEmptyRoot && notes++ < MAX_PER_CONTAINER) this.note(text, place);

      const method = parent.listsTensors && uncalledMethod(value);
      if (method && this.uncalled++ < MAX_UNCALLED) {
        addDefects(this.checkpoint, [uncalled(path, method)]);
      }

      const bytes = bytesOf(parent.archive.name, value);
      if (bytes) this.visitBytes(value, bytes, place);
      else if (text === undefined) this.visit(value, place);
      else {
        this.visitNumbers(value, place);
        // An empty dict may be of a class that has attributes too.
        if (entriesOf(value)) this.leave(stateOf(value), place);
      }
    });
  }

  private visit(value: Pickled, place: Place): void {
    if (this.known.has(value)) return;
    const tensor = tensorOf(place.archive, value);
    if (tensor) {
      this.add(tensor, place);
      this.found.push(value);
      // A tensor may have attributes. An array's state is its values.
      const call = unwrapped(value);
      if (call?.kind.startsWith("_rebuild_")) this.leave(stateOf(call), place);
      return;
    }
    if (this.ancestors.has(value)) return;
    const isPutOff =
      (place.depth > 0 && isOtherObject(value)) ||
      (!this.isFirstRound && this.ancestors.size >= LIMITS.nesting);
    if (this.visited.has(value)) {
      if (!this.isFirstRound || isPutOff) return;
      if (++this.repeats > LIMITS.repeats) {
        this.refuse(LIMITS.repeats, "repeated references to dicts and lists");
      }
    }
    this.visited.add(value);
    if (isPutOff) {
      const listsTensors = place.listsTensors && !place.isInTensor;
      this.objects.push([value, { ...shortened(place), listsTensors }]);
    } else this.enter(value, place);
  }

  private enter(value: Pickled, place: Place): void {
    const optimizer = asOptimizerStateDict(value);
    const members = membersOf(optimizer ?? value);
    if (!members) return;
    if (this.ancestors.size >= LIMITS.nesting) this.refuse(LIMITS.nesting, "levels of nesting");
    const { tensors } = this.checkpoint;
    const before = tensors.length;
    const call = unwrapped(value);
    const wrapper = call?.kind === WRAPPER ? call : undefined;
    const inside = {
      ...place,
      depth: place.depth + 1,
      isInTensor: place.isInTensor || !!wrapper,
      isInStateDict:
        place.isInTensor || wrapper ? place.isInStateDict : isStateDict(value, members),
    };

    this.ancestors.add(value);
    this.visitMembers(members.named, inside);
    if (members.unnamed) this.visitMembers(members.unnamed, { ...inside, notesText: false });
    this.ancestors.delete(value);
    this.leave(members.unlisted ?? [], inside);
    if (optimizer) this.leave([["param_groups", dig(value, "param_groups") ?? null]], inside);
    nameBySavedNames(optimizer ?? value, tensors, before);
    if (wrapper && place.listsTensors) this.checkWrapper(wrapper, tensors.slice(before), place);
  }

  /** A subclass whose tensors are not all of its values is never passed as read. */
  private checkWrapper(wrapper: Instance, parts: StoredTensor[], place: Place): void {
    const [type, ...fields] = wrapper.args;
    const unread = (why: string) => empty(place.archive, fields, why);
    if (parts.length === 0) {
      this.add(unread("its class keeps them in a form of its own"), place);
    } else if (type instanceof Global && type.name === "DTensor") {
      const whole = unread("the file holds only one rank's shard");
      const isShard = parts.every(({ shape }) => elementCount(shape) < elementCount(whole.shape));
      if (isShard) this.add(whole, { ...place, listsTensors: false });
    }
  }

  /** Bytes may be a save of their own, as Transformer Engine's `_extra_state` is. */
  private visitBytes(value: Pickled, bytes: Bytes, place: Place): void {
    if (this.visited.has(value)) return;
    this.visited.add(value);
    try {
      const archive = nestedArchive(place.archive, bytes);
      if (archive) {
        this.visitMembers([["", archive.root]], { ...place, archive, notesText: false });
        return;
      }
    } catch (error) {
      if (!(error instanceof Failure) || error.code === "limit-exceeded") throw error;
    }
    if (bytes.storedSize < MIN_OPAQUE_BYTES) return;
    const tensor = { name: "", dtype: DTYPES.uint8, shape: [bytes.storedSize] };
    const why = "it is bytes in a form that Ulpscope does not know";
    this.add(withoutValues(tensor, why), { ...place, listsTensors: false });
  }

  /** NaN or Inf among Python's own numbers, such as a learning rate, is for the audit to judge. */
  private visitNumbers(value: Pickled, place: Place): void {
    const numbers = numbersIfNonFinite(value);
    if (!numbers) return;
    const { readInto } = memorySource("", new Uint8Array(Float64Array.from(numbers).buffer));
    const tensor = { name: "", dtype: DTYPES.float64, shape: [numbers.length], readInto };
    this.add({ ...tensor, isPythonNumbers: true }, { ...place, listsTensors: false });
  }

  private leave(members: Member[], place: Place): void {
    if (members.length === 0) return;
    const depth = place.depth + 1;
    this.leftovers.push([
      members,
      { ...shortened(place), depth, listsTensors: false, notesText: false },
    ]);
  }

  private add(tensor: StoredTensor, { path, listsTensors, isInStateDict }: Place): void {
    const { tensors, unlisted } = this.checkpoint;
    // {"a.b": x, "a": {"b": y}} would give two tensors one name.
    tensor.name = this.names.has(path) ? `${path}#${tensors.length + unlisted.length}` : path;
    this.names.add(path);
    if (isInStateDict && listsTensors) tensor.isInStateDict = true;
    (listsTensors ? tensors : unlisted).push(tensor);
    if (tensor.affine) unlisted.push({ ...tensor.affine.scale, name: `${tensor.name}_scale` });
    if (tensors.length + unlisted.length > LIMITS.tensors) this.refuse(LIMITS.tensors, "tensors");
  }

  private note(text: string, { path, depth, notesText }: Place): void {
    const { metadata } = this.checkpoint;
    const limit = depth <= ALWAYS_KEPT_DEPTH ? 4 * MAX_METADATA : MAX_METADATA;
    if (notesText && metadata.size < limit) metadata.set(path, text);
  }

  private refuse(limit: number, what: string): never {
    throw overLimit(this.checkpoint.name, limit, what);
  }
}

function shortened(place: Place): Place {
  const { path } = place;
  if (path.length <= MAX_OBJECT_NAME) return place;
  return { ...place, path: `${path.slice(0, 100)}…${path.slice(-100)}` };
}
