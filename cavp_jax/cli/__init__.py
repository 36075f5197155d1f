"""The `cavp-jax` command. Each subcommand has `arguments` and `run`, and imports lazily."""

import argparse
import contextlib
import gc
import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from cavp_jax import __version__
from cavp_jax.cli import caption, process
from cavp_jax.errors import UserError

COMMANDS = (
    "train check prepare evaluate score compare caption explain report export download import "
    "table submit trust"
).split()


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parses the flags. `train` and `check` take the unknown ones as overrides of their config."""
    parser = argparse.ArgumentParser(prog="cavp-jax", description="Context-aware image captioning.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module_name = "import_" if name == "import" else name
        module = importlib.import_module(f"{__name__}.{module_name}")
        summary = (module.__doc__ or "").splitlines()[0]
        command = commands.add_parser(
            name, help=summary, description=module.__doc__, allow_abbrev=False
        )
        module.arguments(command)
        command.set_defaults(run=module.run)
    options, overrides = parser.parse_known_args(argv)
    options.overrides = overrides
    if overrides and options.command not in ("train", "check"):
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    return options


def _run(options: argparse.Namespace) -> None:
    """Runs a command as the only writer of its --out, with its log above the progress bars."""
    from tqdm.contrib.logging import logging_redirect_tqdm

    from cavp_jax import files

    logger = logging.getLogger("cavp_jax")
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    out = getattr(options, "out", None)
    # `download` resumes under a lock of its own, and `caption --out txt` only adds files.
    writes_text_files = options.command == "caption" and out == caption.TEXT_FILES
    adds_to_folder = options.command == "download" or writes_text_files
    claimed = files.claim(out) if out and not adds_to_folder else contextlib.nullcontext()
    try:
        with logging_redirect_tqdm([logger]), claimed:
            options.run(options)
    finally:
        logger.handlers = []


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that `argv` names, and returns its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A terminal may know only ASCII.
    try:
        _run(_parse(argv))
        sys.stdout.flush()
    except BrokenPipeError:  # Such as `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print(f"Stopped. {stop}".strip(), file=sys.stderr)
        return 130
    return 0


def run_and_exit(argv: Sequence[str] | None = None) -> NoReturn:
    """Runs a command as the whole process."""
    process.keep_freed_memory()
    gc.set_threshold(10_000)  # Tracing and reading make millions of objects, few of them garbage.
    # Ctrl-C ends the process at once, as SIGTERM does, even inside the compiler. That is safe,
    # because every result appears whole. Training has handlers of its own, and saves first.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = main(argv)
    gc.freeze()  # Or Python would spend a quarter of a second collecting JAX's modules as it exits.
    sys.exit(status)
