"""The records, columns and paths of the store format."""
