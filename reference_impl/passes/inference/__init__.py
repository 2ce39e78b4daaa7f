"""Post-grad passes for serving, and their manager."""
