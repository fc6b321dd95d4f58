"""`splatlabel train`: a package or module for each model, and what they share."""
