"""One folder per serving engine: its flags, evidence reader, probe and sizing rules."""
