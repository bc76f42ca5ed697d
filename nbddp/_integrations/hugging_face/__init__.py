"""The Transformers `Trainer`, and the libraries that are built on it."""
