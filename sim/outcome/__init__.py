"""What happened to each request, what it cost, and the summary of that."""
