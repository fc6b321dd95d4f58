"""Published labels in the formats that other tools read."""
