"""A person's review: edits, classes, signatures and amendments."""
