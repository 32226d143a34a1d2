"""ReWOO: plan all the evidence at once, gather it, and solve."""
