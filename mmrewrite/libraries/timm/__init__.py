"""timm: the model source `timm:NAME`. Its models need no rules of their own."""
