"""The analyser's blood counts: receiving them, and attaching them to films by accession."""
