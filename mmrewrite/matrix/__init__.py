"""Export many models to many backends, so that one failure costs one cell."""
