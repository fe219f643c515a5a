#!/usr/bin/env python3
"""`mmrewrite deploy`, at the path where mmdeploy has it."""

import sys

from mmrewrite.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["deploy", *sys.argv[1:]]))
