"""Decides which events `--notify` posts, and words them."""

from dataclasses import dataclass

from ..core.callbacks import public_fields
from ..core.log import Json

FAILED = "failed"  # the key that every failure of a job shares

_HANG_SECONDS = 120


@dataclass(frozen=True)
class Notice:
    key: str  # the same on every rank that has this to report
    text: str
    details: Json
    also_claims: str | None = None  # the key of a notice that this one makes redundant


def notice_of(type: str, event: Json, *, is_launcher: bool) -> Notice | None:
    if type == "finding":
        return _of_finding(event["finding"])
    if type == "failure":
        return _of_failure(event, is_launcher)
    step = event.get("step")
    if type == "stall" and event["seconds"] >= _HANG_SECONDS:
        if not (event.get("excused") or event.get("ended")):
            text = f"No progress for {event['seconds']:.0f} s at step {step}."
            return _incident("stall", f"stall {step}", text, event)
    elif type == "signal":
        return _incident("signal", event["signal"], f"Got {event['signal']}.", event)
    elif type == "placement" and event.get("restarts"):
        text = f"torchrun restarted the job (restart {event['restarts']})."
        return _incident("restart", text, text, event)
    elif type == "restore" and event["source"] == "peer" and step:
        return _incident("heal", f"heal {step}", f"Healed from a peer at step {step}.", event)
    elif type == "restore" and step is not None and (event.get("from") or 0) > step:
        text = f"Rolled back from step {event['from']} to step {step}."
        return _incident("rollback", text, text, event)
    elif type == "supervision":
        return _incident("supervision", event["mesh"], event["report"], event)
    elif type == "gap" and event.get("unwatched"):
        return _incident("unwatched", event["part"], event["message"], event)
    return None


def _of_finding(finding: Json) -> Notice | None:
    if finding["severity"] != "error" or finding.get("fromRank") is not None:
        return None
    key = " ".join(str(finding.get(it)) for it in ("kind", "step", "file", "line"))
    lines = [f"error at step {finding['step']}: {finding['message']}", *_place(finding)]
    text = "\n".join([*lines, *finding.get("consequences", ()), f"Fix: {finding['fix']}"])
    return Notice(key, text, {"finding": public_fields(finding)})


def _of_failure(event: Json, is_launcher: bool) -> Notice | None:
    error = event["error"]
    if error.startswith("KeyboardInterrupt") or error == "exit code 130":
        return None
    text = f"Ended with {error}" if is_launcher else f"Failed at step {event['step']}: {error}"
    # These follow from another process's failure, and are news only if that could not be posted.
    if is_launcher or event["kind"] == "peer":
        return _incident(event["kind"], FAILED, text, {} if is_launcher else event)
    notice = _incident(event["kind"], f"{event['kind']} {event['step']}", text, event)
    return Notice(notice.key, notice.text, notice.details, also_claims=FAILED)


def _incident(kind: str, key: str, text: str, event: Json) -> Notice:
    where = {it: event[it] for it in ("step", "file", "line") if event.get(it) is not None}
    incident = {"kind": kind, "cause": text, **where}
    return Notice(key, "\n".join([text, *_place(event)]), {"incident": incident})


def _place(fields: Json) -> list[str]:
    return [f"at {fields['file']}:{fields.get('line')}"] if fields.get("file") else []
