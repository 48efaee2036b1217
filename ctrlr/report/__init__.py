"""The HTML report: the only code that uses matplotlib or Jinja2."""
