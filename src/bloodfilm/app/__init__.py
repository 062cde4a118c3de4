"""The bench app: a page, and a local HTTP server that is a thin layer over the services."""
