"""`python -m ulpscope`: runs a script or a module as Python would, under the probe."""

import argparse
import dataclasses
import os
import sys
from typing import get_args

from .core.console import say
from .launch import Target
from .options import DEFAULT_PAUSE_TIMEOUT, FAULT_EXIT_CODE, OnFault, Options
from .session import Session
from .version import __version__
from .workers import Workers


def parse(arguments: list[str]) -> tuple[Options, Target]:
    parser = argparse.ArgumentParser(
        prog="python -m ulpscope",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS]",
        description="Run a PyTorch trainer under the Ulpscope probe.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--version", action="version", version=__version__)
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
    add("--parent", help=argparse.SUPPRESS)  # the probe that launched this rank
    add("-m", dest="module", action="store_true", help="run a module, as python -m does")
    add("target", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    given = parser.parse_args(arguments)

    words = given.target[1:] if given.target[:1] == ["--"] else given.target
    if not words:
        parser.error("give a script, or -m and a module")
    target = Target(words[0], words[1:], is_module=given.module)
    if not target.is_module and not os.path.exists(target.name):
        parser.error(f"there is no file {target.name!r} in {os.getcwd()}")
    names = {field.name for field in dataclasses.fields(Options)}
    try:
        options = Options(**{name: value for name, value in vars(given).items() if name in names})
    except ValueError as error:
        parser.error(str(error))
    return options, target


def main() -> None:
    options, target = parse(sys.argv[1:])
    script = target.name if target.is_module else target.path
    session = Session.shared(options, script)
    folder = session.folder
    inherited = dataclasses.replace(options, dir=str(folder.path), parent=folder.process)
    workers = Workers(inherited, script, is_parent=True)
    workers.follow()
    try:
        session.wait_if_asked()
        with workers.supervised_by(session):
            target.run()
    except BaseException as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            say(f"{sys.executable} has no torch. Use the interpreter that you train with.")
        session.endings.script_ended(error)
        raise
    session.endings.script_ended(None)


if __name__ == "__main__":
    main()
