"""The `mmrewrite` command: the only code that prints or exits."""
