"""The network that finds burnt-in captions: drawn text on real films."""
