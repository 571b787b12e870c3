"""Records, evidence, the outcome rule, costs, audit, report and export."""
