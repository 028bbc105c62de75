"""The path of a request, whatever dialect it came in."""
