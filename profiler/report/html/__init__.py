"""The report as one HTML file that needs no network."""

from profiler.report.html.page import html_report

__all__ = ["html_report"]
