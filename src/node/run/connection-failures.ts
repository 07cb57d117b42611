// Every way that talking to a probe can fail. `host` is "name:port", and never holds a token.
import { Failure } from "../../failure";
import { PROTOCOL_VERSION } from "../../protocol/wire";

export function unreachable(host: string, cause: string): Failure {
  return new Failure(
    "unreachable",
    `Could not connect to ${host} (${cause}). Check that the trainer is still running, and that its port is forwarded if it runs on another machine.`,
  );
}

export function noAnswer(host: string): Failure {
  return new Failure(
    "no-answer",
    `${host} did not answer in time. The trainer may be frozen, or this may not be its address: compare it with the run's endpoint file.`,
  );
}

export function wrongToken(host: string): Failure {
  return new Failure(
    "wrong-token",
    `The token is wrong for the probe at ${host}. Each process makes a new one: copy it from the endpoint file in the run's folder.`,
  );
}

export function notAProbe(host: string): Failure {
  return new Failure(
    "not-a-probe",
    `Something answers at ${host}, but it is not an Ulpscope probe. Use the \`url\` from the endpoint file in the run's folder.`,
  );
}

export function connectionLost(host: string): Failure {
  return new Failure(
    "connection-lost",
    `The connection to ${host} closed. The trainer has probably ended; what it recorded is in its run folder.`,
  );
}

export function probeIsNewer(host: string): Failure {
  return new Failure(
    "protocol-too-old",
    `The probe at ${host} speaks a newer protocol than this Ulpscope, which speaks protocol ${PROTOCOL_VERSION}. Update the Ulpscope extension or command.`,
  );
}

export function probeIsOlder(host: string): Failure {
  return new Failure(
    "protocol-too-new",
    `The probe at ${host} speaks an older protocol than this Ulpscope, which speaks protocol ${PROTOCOL_VERSION}. Update the trainer's ulpscope package, or launch the trainer from the editor.`,
  );
}

/** The probe's own sentence, unless there is more to say from this side. */
export function refusal(host: string, code: string | undefined, message: string): Failure {
  if (code === "protocol-too-old") return probeIsNewer(host);
  if (code === "protocol-too-new") return probeIsOlder(host);
  if (code === "unknown-method") {
    const advice = "Update the trainer's ulpscope package, or launch it from the editor.";
    return new Failure(code, `The probe at ${host} is too old for this. ${advice}`);
  }
  return new Failure(code ?? "refused", message);
}
