"""Plain Transformers, with no server around it."""
