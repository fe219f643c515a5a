"""Each module here is a subcommand, named as the module is, with "-" for "_".

Its docstring is its help. It has `add_arguments(parser)`, and `run(args, terminal)`, which returns
the exit status or None. Every command gets `--json`, `--verbose` and `--traceback`. It imports
anything slow inside `run`, so that `--help` stays quick.
"""
