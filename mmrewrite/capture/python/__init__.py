"""Follow the model's own Python during a capture: its handlers, type tests and text."""
