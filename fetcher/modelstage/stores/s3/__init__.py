"""The S3 store: URIs, settings, credentials, TLS, requests and their diagnosis."""
