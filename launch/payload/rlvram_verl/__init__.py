"""What the hook changes in a run of verl that rlvram started."""
