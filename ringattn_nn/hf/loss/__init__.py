"""A rank's share of the language-model and router losses."""
