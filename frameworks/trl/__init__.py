"""What rlvram knows of trl."""
