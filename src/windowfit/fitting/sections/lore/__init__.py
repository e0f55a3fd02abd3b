"""The lore section."""
