"""Commands for before anything is submitted."""
