"""Submit, follow, stop and audit a whole campaign."""
