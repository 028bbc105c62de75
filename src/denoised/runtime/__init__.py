"""Two back ends behind one interface. The only package that uses ctypes."""
