"""Reaching the store: settings, credentials, trust, requests and their diagnosis."""
