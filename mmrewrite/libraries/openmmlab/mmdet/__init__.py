"""What mmdet's `predict` needs, whichever head it runs."""
