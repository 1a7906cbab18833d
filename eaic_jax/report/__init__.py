"""Results as JSON, CSV and plots."""
