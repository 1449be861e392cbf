"""Object stores: what their failures mean, paths in them, and local copies of their files."""
