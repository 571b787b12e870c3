"""Hold a campaign to one set of models, data, code and settings."""
