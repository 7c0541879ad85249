"""What people submit: a model, and how it should generate, be prompted and be judged."""
