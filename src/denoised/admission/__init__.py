"""One queue for memory, concurrency and pooled contexts."""
