"""Formats that the library reads through a table of chunks, which these modules fill."""
