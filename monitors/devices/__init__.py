"""Where memory readings come from: a source for each kind of device."""
