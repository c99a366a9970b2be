"""Sending a bundle to the Hub or into an archive, and fetching one back."""
