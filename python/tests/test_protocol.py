"""The wire and the record, against the fixtures that the TypeScript tests read too."""

import json
import stat
from types import SimpleNamespace

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from editor import Editor
from trainer import FIXTURES
from ulpscope.link import events
from ulpscope.link.debugger import Debugger
from ulpscope.link.folder import RunFolder
from ulpscope.link.record import Record
from ulpscope.link.server import Server

SAMPLE = (FIXTURES / "protocol" / "format-1.ulpscope.jsonl").read_text().splitlines()
EXCHANGES = json.loads((FIXTURES / "protocol" / "wire.json").read_text())


@pytest.fixture
def probe(tmp_path):
    folder = RunFolder(tmp_path, "train.py", 0)
    record = Record(folder)
    record.open()
    log = events.EventLog(record)
    log.emit("start")
    server = Server(log, Debugger(log), json.loads(SAMPLE[0])["process"])
    yield SimpleNamespace(folder=folder, log=log, url=server.url, token=server.token)
    server.close()


def test_the_exchanges(probe):
    editor = Editor(probe.url, probe.token)
    for exchange in EXCHANGES:
        reply = editor.send(exchange["request"])
        assert reply["id"] == exchange["request"]["id"]
        assert reply.get("result") == exchange.get("result"), exchange["name"]
        assert reply.get("error", {}).get("data", {}).get("code") == exchange.get("error")


def fields(value, path=""):
    """Every path into a JSON value, with the kind of what lies there."""
    if path in ("settings.versions", "settings.flags", "settings.layers[].values"):
        return {(path, "any names")}
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for item in value for found in fields(item, f"{path}[]")}
    is_number = type(value) in (int, float) or value in ("NaN", "Infinity", "-Infinity")
    return {(path, "number" if is_number else type(value).__name__)}


def test_a_real_record_has_only_the_samples_fields(train):
    def all_fields(record):
        return {found for event in record for found in fields(event, event["type"])}

    run = train(
        FIXTURES / "cases" / "steady_overflow.py", ["--on-fault", "pause", "--pause-timeout", "0"]
    )
    samples = (FIXTURES / "protocol").glob("*.ulpscope.jsonl")
    lines = [line for sample in samples for line in sample.read_text().splitlines()]
    known = all_fields(map(json.loads, lines))
    summaries = {"min", "max"}  # the sample shows these on other tensors
    assert {f for f in all_fields(run.events()) - known if f[0][-3:] not in summaries} == set()
    assert run.events()[0]["format"] == json.loads(SAMPLE[0])["format"]


@pytest.mark.parametrize(
    ("token", "options", "status"),
    [(None, {}, 401), ("wrong", {}, 401), ("right", {"origin": "http://localhost"}, 403)],
)
def test_the_handshake_is_guarded(probe, token, options, status):
    with pytest.raises(InvalidStatus) as refusal:
        Editor(probe.url, probe.token if token == "right" else token, **options)
    assert refusal.value.response.status_code == status


def test_bad_messages_end_at_most_their_own_connection(probe):
    editor = Editor(probe.url, probe.token)
    codes = [editor.send(text)["error"]["data"]["code"] for text in ("{", "[" * 9999, "[]")]
    assert codes == ["parse-error", "parse-error", "invalid-request"]
    with pytest.raises(ConnectionClosed):
        editor.send(" " * 100_000)
    assert "result" in Editor(probe.url, probe.token).call("hello", protocol=1)


def test_a_late_editor_gets_history_that_has_left_memory(probe, monkeypatch):
    monkeypatch.setattr(events, "_RECENT_BYTES", 1000)
    for step in range(500):
        probe.log.emit("step", step=step)
    editor = Editor(probe.url, probe.token)
    editor.call("hello", protocol=1)
    editor.call("subscribe", **{"from": 7})
    editor.next_event("step", step=499)
    assert [event["seq"] for event in editor.events] == list(range(7, 501))


def test_the_token_is_private(start):
    run = start(FIXTURES / "cases" / "healthy_01.py", ["--wait"])
    endpoint = run.endpoint_file
    published = json.loads(endpoint.read_text())
    assert stat.S_IMODE(endpoint.stat().st_mode) == 0o600
    assert published["url"].startswith("ws://127.0.0.1:")
    Editor.attach(run).next_event("end")
    run.finish()
    assert published["token"] not in run.stderr + json.dumps(run.events())
    assert not endpoint.exists()
