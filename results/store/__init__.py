"""The records of a campaign folder."""
