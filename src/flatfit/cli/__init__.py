"""The `flatfit` command. Nothing numerical is imported until a command runs, so that `--help` is quick."""

from __future__ import annotations

import gc
import os
import shlex
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Sequence

from flatfit.problems import FitWarning, InputError
from flatfit.provenance import Provenance, recording
lazy from flatfit.cli.commands import app
lazy from flatfit.display.tables import printable
lazy from flatppl import CompilationError

#: The exit status for bad input and for Ctrl-C. A result gives 0 if it is `ok`, and otherwise 1.
BAD_INPUT, INTERRUPTED = 2, 130
#: In seconds: how long Ctrl-C waits for the program to tidy up.
_GRACE = 1.5
_STOPPED = "flatfit: interrupted"


def run(arguments: Sequence[str]) -> int:
    """Runs one command line, and gives its exit status."""
    try:
        with warnings.catch_warnings(), recording(Provenance(shlex.join(["flatfit", *arguments]))):
            warnings.filterwarnings("ignore", category=FitWarning)  # problems are part of the output
            app(list(arguments), prog_name="flatfit")
    except SystemExit as end:
        return int(end.code or 0)
    except Exception as error:
        if "--traceback" in arguments:
            raise
        print(f"flatfit: {_explained(error)}", file=sys.stderr)
        return BAD_INPUT
    return 0


def _explained(error: Exception) -> str:
    text = "\n".join(printable(line.expandtabs()) for line in str(error).split("\n"))
    if isinstance(error, InputError | CompilationError | OSError | ImportError):
        return text
    if isinstance(error, MemoryError):
        return f"there is not enough memory. {text}"
    return f"unexpected {type(error).__name__}: {text}\nThis is a fault of flatfit; --traceback shows where."


def _end_soon_after_ctrl_c() -> None:
    """Python notices a signal only between library calls, and one of XLA or LAPACK can take minutes."""
    heard, told = socket.socketpair()
    told.setblocking(False)
    signal.set_wakeup_fd(told.detach(), warn_on_full_buffer=False)

    def watch() -> None:
        while heard.recv(1)[0] != signal.SIGINT:
            pass
        time.sleep(_GRACE)
        print(_STOPPED, file=sys.stderr, flush=True)
        os._exit(INTERRUPTED)

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    _end_soon_after_ctrl_c()
    gc.set_threshold(50_000)  # imports and programs are many objects and little garbage
    try:
        status = run(sys.argv[1:])
    except KeyboardInterrupt:
        status = INTERRUPTED
    if status == INTERRUPTED:
        print(_STOPPED, file=sys.stderr)
    gc.freeze()
    sys.exit(status)
