"""What reading a log takes, whichever engine wrote it."""
