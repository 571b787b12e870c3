"""Read the files that users write."""
