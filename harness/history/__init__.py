"""What many runs say together: a timeline for each cell, and the regressions that are open."""
