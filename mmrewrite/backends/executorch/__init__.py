"""ExecuTorch, from the captured program."""
