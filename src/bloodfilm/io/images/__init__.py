"""Image files, slides and videos as pixels."""
