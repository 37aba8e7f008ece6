"""The base of a runner in which a framework's own trainer runs the loop."""
