"""Runs the command-line program that the wheel carries."""

import os
import signal
import sys

from . import _native


def main() -> None:
    program = os.path.join(os.path.dirname(_native.__file__), "bin", "tensorduct")
    # Python ignores SIGPIPE, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(program, ["tensorduct", *sys.argv[1:]])


if __name__ == "__main__":
    main()
