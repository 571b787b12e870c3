"""Check a site and a protocol before they cost anything."""
