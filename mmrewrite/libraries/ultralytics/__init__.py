"""Ultralytics: the model source `ultralytics:FILE`, its detection task, and its suppression."""
