"""Plan-and-Execute: steps with goals, each carried out by a tool or by an inner planner."""
