"""The web app, and the entry point of a Space. Takes the options of `cxr demo`."""

import sys

from cxr_hf.cli import main

if __name__ == "__main__":
    sys.exit(main(["demo", *sys.argv[1:]]))
