"""Call a model that keeps state as a function, with the state as its last inputs and outputs."""
