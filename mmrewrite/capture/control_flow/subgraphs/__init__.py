"""Branches and loops as higher-order operators of the captured graph."""
