"""The vocabulary that every layer shares: settings, requests, records, units and errors."""
