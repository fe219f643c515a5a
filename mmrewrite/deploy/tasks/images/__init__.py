"""The image tasks, for any library: its preprocessing is measured, and exported as a step."""
