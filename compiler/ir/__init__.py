"""A graph of a dozen ops over packed tokens, each with one shape rule and one reference implementation."""
