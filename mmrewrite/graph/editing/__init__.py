"""The edits behind `Graph` and `TracedModule.flatten`."""
