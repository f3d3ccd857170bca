"""The same as `orthoattn eval`."""

import sys

from orthoattn.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
