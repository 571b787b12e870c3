"""Run only a script's launch, and the commands that prepare it. See docs/scripts.md."""
