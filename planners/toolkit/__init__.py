"""What several strategies share: building prompts, reading replies and checking settings."""
