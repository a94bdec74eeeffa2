"""What `inspect`, `bench` and `doctor` report."""
