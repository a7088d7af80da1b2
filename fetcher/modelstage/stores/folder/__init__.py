"""The folder store: a model on a volume claim, an image volume or a disk."""
