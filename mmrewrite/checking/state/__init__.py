"""Find a model's state by running streams of calls, and check a file over such streams."""
