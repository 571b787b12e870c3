"""The response lengths among which a search for the longest one chooses."""

RESPONSE_LENGTH = "max_response_length"
LENGTH_STEP_TOKENS = 256
