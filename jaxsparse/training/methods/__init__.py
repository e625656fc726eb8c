"""The sparse-training methods, one to a file."""
