"""Reading, aligning, caching and cutting volumes."""
