"""The files of a run directory. Stored names are independent of the names in the code."""
