/**
 * Something the user can act on: `message` names the cause and the way out, and `code` is a
 * stable slug for scripts. Any other error that reaches a front is a bug in Ulpscope.
 */
export class Failure extends Error {
  constructor(
    readonly code: string,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
    this.name = "Failure";
  }
}

export function asFailure(error: unknown): Failure {
  if (error instanceof Failure) return error;
  const message = error instanceof Error ? error.message : String(error);
  return new Failure("internal", message, { cause: error });
}
