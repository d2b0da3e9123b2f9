"""What several samples of one question are worth, and how few will do."""
