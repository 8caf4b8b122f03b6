"""This process's place among the ranks, and their grid."""
