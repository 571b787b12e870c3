"""The published tasks, the methods that they compare, and their scores."""
