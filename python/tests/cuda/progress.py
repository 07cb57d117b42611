"""A pytest plugin that writes each outcome at once, for a run that may be ended at any time."""

import json

import pytest


def pytest_addoption(parser):
    parser.addoption("--progress", help="the file to write to")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # Workers report to the main process.
        config.pluginmanager.register(Progress(config.getoption("progress")))


class Progress:
    def __init__(self, path):
        self._path = path

    def _write(self, **event):
        with open(self._path, "a") as file:
            print(json.dumps(event), file=file)

    def pytest_collection_finish(self, session):
        self._write(collected=[item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self._write(collected=list(ids))

    def pytest_collectreport(self, report):
        if report.failed:
            self._write(test=report.nodeid, has_passed=False, report=report.longreprtext)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._write(test=report.nodeid, has_passed=report.passed, report=report.longreprtext)
