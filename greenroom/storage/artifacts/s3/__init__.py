"""The store as a folder in an S3 bucket, on AWS or any compatible server."""
