"""The pages for people. Each works without JavaScript, which only makes it smoother."""
