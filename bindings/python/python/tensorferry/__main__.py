"""The `tensorferry` command."""

import signal
import sys

from . import _native


def main() -> None:
    """Runs the command with the process's arguments."""
    # The command has a handler of its own, which removes its unfinished files.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["tensorferry", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
