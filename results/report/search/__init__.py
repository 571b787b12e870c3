"""What a user is told of a search, in the words that the terminal and the report share."""
