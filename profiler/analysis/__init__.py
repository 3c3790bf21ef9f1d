"""Pure analysis of measurements."""
