"""`python -m ulpscope`: runs a script, a module or any command under the probe."""

import argparse
import dataclasses
import os
import re
import shlex
import shutil
import sys

from . import environment
from .command import Command, end_as, exit_code
from .core.console import say
from .flags import add_flags, options_of
from .incidents import tracebacks
from .launch import Target
from .options import Options
from .session import Session
from .version import __version__
from .workers import Workers

_NO_TRAINER = (
    "No trainer was watched: no Python process below this command built an optimizer, called "
    "backward or joined a process group, as far as the run's folder shows. A trainer is missed if "
    "its environment is cleared (a container, ssh), if PYTHONPATH is replaced and not added to, "
    "if Python gets -I, -E or -S, or if it starts after the command ends. Start such a trainer "
    "with python -m ulpscope."
)


def parse(arguments: list[str]) -> tuple[Options, Target | list[str]]:
    """Returns the options, and a program for this Python or the words of a command."""
    parser = argparse.ArgumentParser(
        prog="python -m ulpscope",
        usage="%(prog)s [options] (SCRIPT | -m MODULE | --exec COMMAND) [ARGS]",
        description="Run a PyTorch trainer under the Ulpscope probe.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--version", action="version", version=__version__)
    add_flags(parser)
    add("--local_rank", help=argparse.SUPPRESS)  # DeepSpeed's launcher puts it first
    kind = parser.add_mutually_exclusive_group().add_argument
    kind("-m", dest="module", action="store_true", help="run a module, as python -m does")
    kind("--exec", action="store_true", help="run any command, and watch the trainers it starts")
    add("target", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    given = parser.parse_args(arguments)
    try:
        options = options_of(given)
    except ValueError as error:
        parser.error(str(error))

    words = given.target[1:] if given.target[:1] == ["--"] else given.target
    if not words:
        parser.error("give a script, -m and a module, or --exec and a command")
    name = words[0]
    if re.match(r"\w+=", name) and not os.path.exists(name):
        variable = name.partition("=")[0]
        parser.error(f"set {variable} before python -m ulpscope, or use --exec env {variable}=...")
    if given.exec:
        if not shutil.which(name):
            parser.error(_why_no_command(name))
        return options, words
    for_script = [f"--local_rank={given.local_rank}"] if given.local_rank else []
    target = Target(name, [*for_script, *words[1:]], is_module=given.module)
    if target.is_other_program:
        parser.error(f"{name} is not a Python script. Put --exec before it: {_as_command(name)}")
    if not target.is_module and not os.path.exists(name):
        parser.error(f"there is no file {name!r} in {os.getcwd()}")
    return options, target


def _why_no_command(name: str) -> str:
    if os.path.isfile(name):
        return f"{name} is not a command on PATH or an executable path. Use {_as_command(name)}"
    if " " in name:
        return "--exec takes a command and its arguments as separate words. Remove the quotes."
    return f"there is no command {name!r} on PATH or in {os.getcwd()}"


def _as_command(name: str) -> str:
    """Suggests how to run a program with --exec."""
    if shutil.which(name):
        words = [name]
    elif shutil.which(local := os.path.join(os.curdir, name)):
        words = [local]
    else:
        words = ["python" if name.endswith(".py") else "bash", name]
    return f"--exec {shlex.join(words)}"


def main() -> None:
    options, target = parse(sys.argv[1:])
    try:
        outer = environment.inherited_options()
    except ValueError as error:
        say(str(error))
        outer = None
    if outer:
        Workers(outer, None, is_parent=False).mark("started")
        if options.dir is None:
            options = dataclasses.replace(options, dir=outer.dir, parent=outer.parent)
    if isinstance(target, Target):
        _run_in_this_process(options, target, exports=bool(outer) or target.is_console_script)
    else:
        _run_command(options, target)


def _for_workers(options: Options, session: Session) -> Options:
    return dataclasses.replace(options, dir=str(session.folder.path), parent=session.folder.process)


def _run_in_this_process(options: Options, target: Target, *, exports: bool) -> None:
    script = target.name if target.is_module else target.path
    session = Session.shared(options, script)
    workers = Workers(_for_workers(options, session), script, is_parent=True)
    workers.follow()
    if exports:
        environment.export(_for_workers(options, session))
    try:
        session.wait_if_asked()
        with workers.supervised_by(session):
            target.run()
    except BaseException as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            say(f"{sys.executable} has no torch. Use the interpreter that you train with.")
        session.endings.script_ended(error)
        if isinstance(error, SystemExit):  # Python keeps the frames of any other exception.
            session.script_exits(error.code, has_unwound=True)
        tracebacks.cover_excepthook()  # The script may have set a hook of its own.
        raise
    session.endings.script_ended(None)


def _run_command(options: Options, words: list[str]) -> None:
    command = Command(words)
    try:
        script = next((word for word in words if word.endswith((".py", ".sh"))), words[0])
        script = os.path.abspath(script) if os.path.isfile(script) else words[0]
        session = Session.shared(options, script)
        environment.export(_for_workers(options, session))
        session.wait_if_asked()
        with Workers(_for_workers(options, session), script, is_parent=True).supervised_by(session):
            status = command.run()
    finally:
        command.close()
    if not session.is_launcher:
        say(_NO_TRAINER)
    # This is left out of the record, which a trainer that starts later may still join.
    session.is_launcher = True
    session.endings.script_ended(SystemExit(exit_code(status)), place={})
    session.close()
    end_as(status)


if __name__ == "__main__":
    main()
