"""The built-in selectors, one in each file."""
