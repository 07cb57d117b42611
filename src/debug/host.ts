/** A trainer that an editor launched. `process` is the id of the process that it started. */
export interface Launched {
  runDir: string;
  process: string;
}

/** VS Code's extension, where the adapter runs inside it. Other editors have only the protocol. */
export interface SessionHost {
  /** After a reload, the trainer that `launch` takes over in place of starting one. */
  reattachTo?: Launched;
  /** The session's trainer records in this folder. */
  launching(runDir: string): void;
  /** The session is connected to its trainer. */
  launched(trainer: Launched): void;
  /** The user ended the launched trainer, or chose to leave it. */
  released(): void;
  /** The trainer went on from a stop, or the session is over. */
  stopEnded(): void;
  /** The launched trainer exited by itself with an error code. */
  failed(): void;
}
