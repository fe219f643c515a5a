"""The built-in rules that serve every model and backend."""
