"""A script that prunes a language model through the Python API."""
