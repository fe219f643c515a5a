"""Turn scripted and traced code back into Python, which the capture can follow."""
