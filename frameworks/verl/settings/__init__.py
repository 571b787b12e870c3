"""Reading verl's settings: their values, and the columns and roles that follow from them."""
