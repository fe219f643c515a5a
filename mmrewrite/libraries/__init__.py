"""What mmrewrite knows of each model library, in a folder each, on the public plugin interface."""
