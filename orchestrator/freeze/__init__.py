"""Pin a protocol's files and seal its predictions."""
