"""One reader process brings a model's weights into shared memory, and each rank takes its tensors from there.

A rank runs `tensors`, `memory` and `line`. The reader is `reader` and all that it imports.
"""
