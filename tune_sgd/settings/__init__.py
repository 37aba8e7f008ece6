"""The settings that users write: declared once, checked, and merged into one `RunSpec`."""
