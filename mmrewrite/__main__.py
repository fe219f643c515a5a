"""`python -m mmrewrite` is the `mmrewrite` command."""

from mmrewrite.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
