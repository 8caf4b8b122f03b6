"""What every host's adapter needs. It imports no host."""
