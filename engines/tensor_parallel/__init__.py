"""Single layers split over neighbouring ranks."""
