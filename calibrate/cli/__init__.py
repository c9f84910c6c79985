"""The `guard` command. Its modules import Keras only once a command runs, so `--help` is instant."""

import os
import sys

from guard.errors import GuardError


def main() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from calibrate.cli.commands import app

    try:
        app()
    except GuardError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
