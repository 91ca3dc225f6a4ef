"""What works on whole models and graphs."""
