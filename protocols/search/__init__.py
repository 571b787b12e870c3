"""`design: search`: the candidates, and the rule that picks each next slot."""
