"""What rewritten text calls. It runs as plain Python until a condition or length is symbolic."""
