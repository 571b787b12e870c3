"""From words as they are written to the text that bash makes of them."""
