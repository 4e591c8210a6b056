"""Server optimisers. Each is a Flower strategy that works with or without KLDSelect."""
