"""Run a script so that only its launch and what prepares it happen. See docs/scripts.md."""
