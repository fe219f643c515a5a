"""Optional patches that make torch's export faster, with the same results."""
