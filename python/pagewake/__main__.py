"""Runs the `pagewake` command that the wheel holds."""

import os
import sys

from pagewake._extension import NATIVE


def main() -> None:
    os.execv(NATIVE / "pagewake", ["pagewake", *sys.argv[1:]])


if __name__ == "__main__":
    main()
