"""Resolving a model in a store, downloading its small files, and publishing the directory."""
