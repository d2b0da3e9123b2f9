"""From words to a basis: the fit and its cache."""
