"""The intermediate representation: traced programs, and one way to read and rewrite them."""
