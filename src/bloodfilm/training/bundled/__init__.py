"""Training recipe for the bundled detector and white-cell classifier."""
