"""The Python interface, and the only place that wires the parts together."""
