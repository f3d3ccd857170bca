"""Importing other programs' models, and exporting ours."""
