"""The experts of a mixture, spread over neighbouring ranks."""
