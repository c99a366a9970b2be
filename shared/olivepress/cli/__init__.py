"""The command line: parse, call the verb, and turn a failure into one message."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from olivepress.basics.errors import OlivepressError
from olivepress.basics.progress import say
from olivepress.cli.parser import parser


def main(argv: Sequence[str] | None = None) -> int:
    options = {key: value for key, value in vars(parser().parse_args(argv)).items() if value is not None}
    command: Callable[..., int | None] = options.pop("command")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected on Windows, it would fail on the first word outside the local code page.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    try:
        return command(**options) or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OlivepressError, OSError) as error:
        say(f"olivepress: {error}")
        return getattr(error, "exit_status", 1)
    except KeyboardInterrupt:
        say("\nolivepress: interrupted")
        return 130


def drive(driver: str) -> None:
    """What a recipe's optimize.py does when it is run: `olivepress build` on its own folder."""
    sys.exit(main(["build", str(Path(driver).absolute().parent), *sys.argv[1:]]))
