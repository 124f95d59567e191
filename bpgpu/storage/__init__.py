"""Files: atomic writes, archives, the stored schema and table output."""
