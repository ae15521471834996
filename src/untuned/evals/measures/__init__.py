"""Measures that need no judge. Each gives values by question, for `stats` to sum up."""
