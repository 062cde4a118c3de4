"""Running an analysis: intake, scheduling and results."""
