"""All that knows Flower's server: the strategies, their channels and the checks of replies."""
