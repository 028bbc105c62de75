"""State machines that choose the next rows of a request and commit what settled."""
