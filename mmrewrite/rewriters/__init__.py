"""How function, module and symbolic rules are applied, and the context that applies them."""
