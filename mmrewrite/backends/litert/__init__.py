"""LiteRT, from the captured program, by way of litert-torch."""
