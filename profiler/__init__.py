"""Measure and predict where an LLM server's memory goes."""
