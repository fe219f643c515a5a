"""From a config and a model to a work directory, and back."""
