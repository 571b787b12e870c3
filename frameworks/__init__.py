"""All that rlvram knows of each training framework, in one folder for each."""
