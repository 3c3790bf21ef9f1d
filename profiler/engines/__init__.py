"""One folder for each serving engine, the interface that they share, and their registry."""
