"""The tune-sgd command. Each of its commands has a file with `add_arguments` and `main`."""

import argparse
import sys
import warnings
from collections.abc import Sequence

from tune_sgd import __version__
from tune_sgd.cli import add, check, export, report, run, status, stop
from tune_sgd.errors import TuneSGDError

_COMMANDS = (run, check, status, stop, add, report, export)
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if "--" in words and words[0] in ("run", "check") else len(words)
    args = _parser().parse_args(words[:end])
    args.script = words[end + 1 :]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(message)
            return int(args.main(args) or 0)
    except TuneSGDError as error:
        _complain(error)
    except OSError as error:
        path = getattr(args, "output", None) or getattr(args, "folder", error.filename)
        _complain(f"{error.strerror or error}: {path}")
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tune-sgd", description="Run, steer or study a sweep.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    return parser


def _complain(message: object) -> None:
    text = str(message).replace("force_resume=True", "--force-resume")
    print(f"tune-sgd: {text}", file=sys.stderr)
