"""Deciding what a model is. Listings and bytes go in, a plan comes out; nothing here does I/O."""
