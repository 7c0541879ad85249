"""What is kept: records, the registry that holds them, and the artifact store."""
