"""Work out which commands a bash script would run, without running any."""
