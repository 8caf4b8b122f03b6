"""One adapter per host framework. Importing an adapter imports its host."""
