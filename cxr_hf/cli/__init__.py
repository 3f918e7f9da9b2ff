"""The `cxr` command: arguments in, tables out. For a fast start-up, a subcommand imports its modules when it runs."""

import argparse
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn

from .. import __version__
from . import audit, data, demo, evaluate, hub, inference, leaderboard, training

# Windows has no SIGHUP.
_TERMINATION_SIGNALS = [member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP")]


class _SubcommandParser(argparse.ArgumentParser):
    """Adds its arguments only if its subcommand is selected, since those of `train` import torch."""

    add_arguments: Callable[[argparse.ArgumentParser], None] | None = None

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if add_arguments := self.add_arguments:
            self.add_arguments = None
            add_arguments(self)
        return super().parse_known_args(args, namespace)


def create_parser() -> argparse.ArgumentParser:
    """The docstring of a subcommand's `run_*` function is its help text."""
    commands = {
        "predict": (inference.add_predict_arguments, inference.run_predict),
        "train": (training.add_train_arguments, training.run_train),
        "evaluate": (evaluate.add_evaluate_arguments, evaluate.run_evaluate),
        "audit": (audit.add_audit_arguments, audit.run_audit),
        "leaderboard": (leaderboard.add_leaderboard_arguments, leaderboard.run_leaderboard),
        "models": (None, leaderboard.run_models),
        "data": (data.add_data_arguments, data.run_data),
        "convert": (inference.add_convert_arguments, inference.run_convert),
        "texture": (inference.add_texture_arguments, inference.run_texture),
        "export": (hub.add_export_arguments, hub.run_export),
        "push": (hub.add_push_arguments, hub.run_push),
        "demo": (demo.add_demo_arguments, demo.run_demo),
    }
    description = "Chest X-ray classifiers. Research software, not a medical device."
    parser = argparse.ArgumentParser(prog="cxr", description=description)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_SubcommandParser)
    for name, (add_arguments, run) in commands.items():
        subparser = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run)
        subparser.add_arguments = add_arguments
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 if an input file was unreadable, 2 if the command failed, or 128 plus a signal number."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        arguments = create_parser().parse_args(argv)
        with _raise_on_termination():
            return arguments.run(arguments)
    except KeyboardInterrupt as interrupt:
        return 128 + (interrupt.signal_number if isinstance(interrupt, _TerminationInterrupt) else signal.SIGINT)
    except BrokenPipeError:  # as in `cxr predict images | head`
        return 141
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        with suppress(OSError):  # stderr may be on the full disk too
            print(f"cxr: {_format_error(error)}", file=sys.stderr)
        return 2
    finally:
        _discard_unwritable_output()


class _TerminationInterrupt(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


@contextmanager
def _raise_on_termination() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that uploads and temporary files are removed.

    A signal that is already handled or ignored, as under `nohup`, stays so.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()  # no other thread may set a handler
    signals = [
        number for number in _TERMINATION_SIGNALS if is_main_thread and signal.getsignal(number) == signal.SIG_DFL
    ]

    def raise_interrupt(signal_number: int, frame: FrameType | None) -> NoReturn:
        for number in signals:  # a closing terminal sends SIGHUP twice, and the second would abort the cleanup
            signal.signal(number, lambda *_: None)
        raise _TerminationInterrupt(signal_number)

    for number in signals:
        signal.signal(number, raise_interrupt)
    try:
        yield
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError | ValueError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):  # as after the predict-only install
        return f"this needs the module {error.name}, which is not installed. Install cxr-hf again, without --no-deps."
    hub_errors = sys.modules.get("huggingface_hub.errors")
    # An invalid option; the wrapper adds the validator's name.
    if hub_errors and isinstance(error, hub_errors.StrictDataclassError):
        return str(error.__cause__ or error)
    return f"{type(error).__name__}: {error} (set PYTHONDEVMODE=1 for the traceback)"


def _discard_unwritable_output() -> None:
    """Python flushes both streams again at exit, and would report a second failure with exit status 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
