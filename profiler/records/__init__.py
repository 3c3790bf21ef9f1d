"""Turns evidence into a record: that of a run, a log, a live server or a measurement file."""
