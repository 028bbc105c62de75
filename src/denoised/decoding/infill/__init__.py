"""Infill of unknown length: writes more than is missing, and cuts it where the suffix fits."""
