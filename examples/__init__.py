"""Programs that show how to use tapconv. Run them from the top of the repository."""
