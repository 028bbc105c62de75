"""What every route needs of HTTP: access, bodies and connections."""
