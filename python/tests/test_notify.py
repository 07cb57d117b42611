"""`--notify` and `on_finding` tell someone of a fault, and cannot harm the job."""

import http.server
import json
import threading

import pytest

from commands import PROBE, execute, run
from ranks import workers
from trainer import HANG_SECONDS
from ulpscope.incidents.notices import notice_of

FAULT = """
model = nn.Linear(4, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    loss = (model(torch.randn(2, 4)) / float(step != 2)).square().mean()  # origin
    opt.zero_grad(); loss.backward(); opt.step()
print("trained", flush=True)
"""


class Webhook(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.posts.append({**body, "as": self.headers["Content-Type"]})
        self.server.may_answer.wait(HANG_SECONDS)
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hook():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.posts, server.statuses, server.may_answer = [], [], threading.Event()
        server.may_answer.set()
        server.url = f"http://127.0.0.1:{server.server_port}/services/T0/B0/unguessable"
        server.flags = ["--notify", server.url]
        # The trainer's environment may name a proxy.
        server.direct = "import os; os.environ['no_proxy'] = '127.0.0.1'\n"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def test_an_error_and_a_crash_are_posted_without_secrets(train, hook):
    crash = f"raise RuntimeError('<!channel> password=hunter2hunter2 at {hook.url}')"
    job = train(hook.direct + FAULT + crash, hook.flags, exit_code=1)
    error, crash = hook.posts
    assert (error["finding"]["step"], error["finding"]["line"]) == (2, job.line_of("# origin"))
    assert f"train.py:{job.line_of('# origin')}" in error["text"] and "Fix: " in error["text"]
    assert (error["run"], error["as"]) == (str(job.run_dir), "application/json")
    assert (crash["incident"]["kind"], crash["incident"]["step"]) == ("exception", 6)
    assert "&lt;!channel&gt;" in crash["text"]
    written = json.dumps([hook.posts, job.events()])
    assert "hunter2" not in written and "unguessable" not in written


def test_a_healthy_run_posts_nothing(train, hook):
    train(hook.direct + FAULT.replace("step != 2", "1"), hook.flags)
    assert hook.posts == []


def test_ranks_with_the_same_fault_post_it_once(train, hook):
    body = "fit(DDP(model), opt, range(4), gain=lambda step: float(step != 2))"
    optimizer = "opt = torch.optim.SGD(model.parameters(), lr=0.1)"
    train(hook.direct + workers(f"{optimizer}\n{body}"), hook.flags)
    assert [it["finding"]["step"] for it in hook.posts] == [2]


def test_a_server_that_never_answers_holds_nothing_up_and_gets_every_post(train, hook):
    hook.may_answer.clear()
    job = train(hook.direct + FAULT + "raise RuntimeError", hook.flags, exit_code=1)
    error, crash = hook.posts
    assert (job.stdout, error["finding"]["step"], crash["incident"]["step"]) == ("trained\n", 2, 6)
    assert "A notification may be lost" in job.stderr


@pytest.mark.parametrize(
    ("statuses", "tries"), [([404], 1), ([302], 1), ([429, 403], 2), ([500] * 3, 3)]
)
def test_a_refusal_is_logged_without_the_url(train, hook, statuses, tries):
    hook.statuses += statuses
    job = train(hook.direct + FAULT, hook.flags)
    assert len(hook.posts) == tries
    assert f"not sent (the server answered {statuses[-1]})" in job.stderr
    assert "unguessable" not in job.stderr


def test_a_killed_command_is_posted(tmp_path, hook):
    execute(tmp_path, "sh", "-c", "kill -9 $$", flags=hook.flags)
    assert [it["incident"]["cause"] for it in hook.posts] == ["Ended with exit code 137"]


def test_a_bad_url_is_refused_and_not_quoted(tmp_path):
    done = run(tmp_path, [*PROBE, "--notify", "unguessable", "--exec", "true"])
    assert done.returncode == 2
    assert "must begin with https://" in done.stderr and "unguessable" not in done.stderr


@pytest.mark.parametrize(
    ("type", "event", "kind"),
    [
        ("stall", {"step": 5, "seconds": 128}, "stall"),
        ("stall", {"step": 5, "seconds": 64}, None),
        ("stall", {"step": 5, "seconds": 128, "excused": True}, None),
        ("signal", {"step": 5, "signal": "SIGTERM"}, "signal"),
        ("placement", {"restarts": 1}, "restart"),
        ("placement", {"restarts": 0}, None),
        ("restore", {"source": "file", "step": 4, "from": 9}, "rollback"),
        ("restore", {"source": "file", "step": 4, "from": None}, None),
        ("restore", {"source": "peer", "step": 4}, "heal"),
        ("supervision", {"mesh": "trainers", "report": "An actor died."}, "supervision"),
        ("gap", {"part": "steps", "message": "No step.", "unwatched": True}, "unwatched"),
        ("gap", {"part": "compiled", "message": "No ranges.", "unwatched": None}, None),
        ("failure", {"kind": "exception", "step": 5, "error": "KeyboardInterrupt"}, None),
    ],
)
def test_which_events_are_incidents(type, event, kind):
    notice = notice_of(type, event, is_launcher=False)
    assert (notice and notice.details["incident"]["kind"]) == kind


def test_a_callback_gets_each_finding_once_and_may_raise(train):
    callbacks = (
        "import json, ulpscope\n"
        "ulpscope.on_finding(lambda finding: 1 / 0)\n"
        "ulpscope.on_finding(lambda finding: print(json.dumps(finding)))\n"
    )
    job = train(callbacks + FAULT)
    told, trained = job.stdout.splitlines()
    assert trained == "trained"
    (recorded,) = job.findings
    for field in ("kind", "severity", "message", "fix", "step", "rank", "phase", "file", "line"):
        assert json.loads(told)[field] == recorded[field]
    assert "A callback of on_finding raised ZeroDivisionError" in job.stderr
