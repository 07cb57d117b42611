"""The probe's flags, which the command line and ULPSCOPE_WATCH share."""

import argparse
import dataclasses
import os
from typing import NoReturn, get_args

from .options import DEFAULT_PAUSE_TIMEOUT, FAULT_EXIT_CODE, OnFault, Options


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dir", metavar="RUN", help="the run's folder (default: a new one in .ulpscope/runs)")
    add("--wait", action="store_true", help="hold until an editor has attached")
    add(
        "--on-fault",
        choices=get_args(OnFault),
        default="continue",
        help="on an error finding: go on (the default), wait for an editor, "
        f"or exit with code {FAULT_EXIT_CODE}",
    )
    add(
        "--pause-timeout",
        type=float,
        default=DEFAULT_PAUSE_TIMEOUT,
        metavar="SECONDS",
        help="how long --on-fault pause waits for an editor (default: %(default).0f)",
    )
    add(
        "--no-audits",
        dest="audits",
        action="store_false",
        help="only check each step for NaN and Inf: no layer ranges, and few silent faults",
    )
    add(
        "--profile-at",
        type=int,
        action="append",
        default=[],
        metavar="STEP",
        help="record a precision profile of this step, counted from 0 (may be repeated)",
    )
    add(
        "--checkpoint-dtype",
        metavar="DTYPE",
        help="report weights that are loaded from any other dtype past step 0, such as bfloat16",
    )
    add(
        "--listen",
        metavar="HOST[:PORT]",
        help="also listen there, for editors on other machines (default: loopback only)",
    )
    add("--tls-cert", type=os.path.abspath, metavar="FILE", help="encrypt that socket (PEM)")
    add("--tls-key", type=os.path.abspath, metavar="FILE", help="the certificate's key (PEM)")
    add("--notify", metavar="URL", help="post each error and incident to this webhook, as Slack's")
    add("--parent", help=argparse.SUPPRESS)  # the probe that launched this rank


def options_of(given: argparse.Namespace) -> Options:
    names = {field.name for field in dataclasses.fields(Options)}
    return Options(**{name: value for name, value in vars(given).items() if name in names})


def parse_options(words: list[str]) -> Options:
    """Parses flags alone. Raises ValueError for a bad one, and never ends the process."""
    parser = _RaisingParser(add_help=False, allow_abbrev=False)
    add_flags(parser)
    return options_of(parser.parse_args(words))


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)
