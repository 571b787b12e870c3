"""A model's sizes, read without its weights."""
