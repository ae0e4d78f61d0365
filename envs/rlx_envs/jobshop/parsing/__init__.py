"""Parsers for job-shop instance files."""
