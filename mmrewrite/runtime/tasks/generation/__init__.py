"""Text generation: the chat template, the decoding loop, and sampling."""
