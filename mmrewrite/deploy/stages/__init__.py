"""The five stages of an export. Each takes records and returns new ones; none imports another."""
