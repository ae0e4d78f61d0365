"""Rules that a mask cannot express: hard constraints and limits on costs."""
