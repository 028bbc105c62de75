"""What `bench` and `eval` share: reaching a server, timing its replies, and saving results."""
