"""What is installed, which rules would apply, and which no longer fit their targets."""
