"""The verl trainer."""
