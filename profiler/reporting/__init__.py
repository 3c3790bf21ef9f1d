"""Records as pandas frames, tables and exports."""
