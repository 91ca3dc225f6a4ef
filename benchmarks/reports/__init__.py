"""Results as tables and charts: of one run, and for the manual."""
