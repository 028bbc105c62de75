"""The decoding methods: what each step of a request computes, and which tokens it makes final."""
