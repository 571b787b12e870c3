"""Join the plan with its commands; run a campaign, a claim, one run."""
