"""Which channels of a model are tied together."""
