"""From words to a basis: the fit, `Space`, and the cache."""
