"""Comparing many runs: a sweep's cells and jobs, and their results as groups, tables and plots."""
