"""Self-contained HTML reports of one family, or of a comparison between runs."""
