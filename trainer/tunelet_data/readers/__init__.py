"""Reads CSV, TSV, JSON, JSON Lines, Parquet, Arrow and Excel files as rows. `files.py` picks the reader."""
