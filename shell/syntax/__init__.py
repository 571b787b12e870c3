"""From the text of a script to a tree of its commands."""
