"""As much of an editor as the tests need."""

import itertools
import json

from safetensors.torch import load
from websockets.sync.client import connect

from trainer import HANG_SECONDS


def numbered(breakpoints):
    return [{"id": number, **breakpoint} for number, breakpoint in enumerate(breakpoints)]


class Editor:
    def __init__(self, url, token, **options):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        # A full queue would stop the pings being heard, while a test on a busy machine computes.
        options = {"max_queue": None, "ping_interval": None, **options}
        opening = connect(url, additional_headers=headers, max_size=None, proxy=None, **options)
        self.socket = opening.__enter__()  # tests end it in their own ways
        self.events = []
        self.statuses = {}
        self._ids = itertools.count(100)
        self.downloaded = bytearray()
        self._seen = 0

    @classmethod
    def attach(cls, trainer, breakpoints=True):
        endpoint = json.loads(trainer.endpoint_file.read_text())
        editor = cls(endpoint["url"], endpoint["token"])
        editor.call("hello", protocol=1)
        editor.call("subscribe", **{"from": 0})
        if breakpoints:
            wanted = [{"on": "nonFinite"}] if breakpoints is True else breakpoints
            editor.ask("setBreakpoints", breakpoints=numbered(wanted))
        editor.call("ready")
        return editor

    def send(self, request):
        self.socket.send(request if isinstance(request, str) else json.dumps(request))
        while (reply := self._receive()) is None:
            pass
        return reply

    def call(self, method, **params):
        return self.send(
            {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        )

    def ask(self, method, **params):
        reply = self.call(method, **params)
        assert "result" in reply, reply
        return reply["result"]

    def refusal(self, method, **params):
        return self.call(method, **params)["error"]["message"]

    def tensors(self, model, module):
        return self.download("tensors", model=model, module=module)

    def download(self, method, **params):
        self.downloaded = bytearray()
        assert self.ask(method, **params)["bytes"] == len(self.downloaded)
        header = json.loads(self.downloaded[8 : 8 + int.from_bytes(self.downloaded[:8], "little")])
        return load(bytes(self.downloaded)), header["__metadata__"]

    def next_event(self, type, **fields):
        while True:
            while self._seen == len(self.events):
                self._receive()
            event = self.events[self._seen]
            self._seen += 1
            if event["type"] == type and fields.items() <= event.items():
                return event

    def _receive(self):
        message = self.socket.recv(HANG_SECONDS)
        if isinstance(message, bytes):
            self.downloaded += message[4:]
            return None
        message = json.loads(message)
        if "id" in message:
            return message
        self.events += message["params"].get("events", [])
        self.statuses.update({it["id"]: it for it in message["params"].get("breakpoints", [])})
        return None
