"""Running a repo's chat template, which is a program, within limits. Needs only jinja2."""
