"""slime, whose logs rlvram can diagnose. rlvram does not launch it."""
