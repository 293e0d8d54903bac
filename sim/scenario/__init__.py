"""The validated settings: units, distributions and one file for each section of a scenario."""
