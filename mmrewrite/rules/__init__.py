"""The built-in rules. Importing a module declares its rules."""
