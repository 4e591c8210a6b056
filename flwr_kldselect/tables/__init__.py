"""A file of label counts in, a table out."""
