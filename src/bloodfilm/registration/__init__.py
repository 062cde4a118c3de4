"""Registration of overlapping images, so that each cell is counted once."""
