"""What is known of a submission, in the form in which it is stored."""
