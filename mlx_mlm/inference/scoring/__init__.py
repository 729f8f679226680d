"""How likely a masked model finds whole texts, and which text of a pair it prefers."""
