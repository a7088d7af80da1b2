"""The Hugging Face Hub, as a store that `push` reads from."""
