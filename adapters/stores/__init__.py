"""What the adapters of all journal stores share."""
