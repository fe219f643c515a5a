"""The rules that one backend needs, in a module for each."""
