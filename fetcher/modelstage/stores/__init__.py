"""Where models are kept. Other code sees only the `Store` interface, and gets one from the factory."""
