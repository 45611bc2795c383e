"""Variants × seeds × sites, with statistics. docs/reference/studies.md describes the files."""
