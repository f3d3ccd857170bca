"""The same as `orthoattn train`."""

import sys

from orthoattn.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
